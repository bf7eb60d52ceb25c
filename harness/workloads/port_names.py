"""Finds a transformers model's weights and modules among those of a GGUF file or an MLX conversion."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator

_OTHER_TOWERS = re.compile(r"vision|visual|audio|multi_modal|(^|\.)mtp\.")
_IN_TRANSFORMERS = {"block_sparse_moe": "mlp", "switch_mlp": "experts", "embed_out": "lm_head"}
"""MLX's names for modules that transformers calls differently."""
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "qkv_proj": ("q_proj", "k_proj", "v_proj")}


def is_for_text(name: str) -> bool:
    """A port may leave out the parts that read images or sound, or that draft more tokens."""
    return not _OTHER_TOWERS.search(name)


def common_path(path: str) -> str:
    """Equal for the same module or weight in MLX and in transformers, whose paths may start differently."""
    parts = [_IN_TRANSFORMERS.get(part, part) for part in path.replace("router.layer.", "router.").split(".")]
    if not is_for_text(path):
        return path
    own = -2 if parts[-1] in ("weight", "bias", "input") else -1
    start = next((place for place, part in enumerate(parts) if part.isdigit()), own)
    return ".".join(parts[start:])


def names_in_mlx(weights: Iterable[str], port: Collection[str]) -> dict[str, tuple[str, ...]]:
    """For each of the `weights` that the port has, the tensors that hold it, in order."""
    by_path = {common_path(name): name for name in port}
    return _matched(weights, lambda name: by_path.get(common_path(name)))


def names_in_gguf(
    weights: Iterable[str], port: Collection[str], architecture: str, layers: int
) -> dict[str, tuple[str, ...]]:
    """As `names_in_mlx`. The gguf package has the table of names that llama.cpp's converter uses."""
    import gguf

    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    if architecture not in known:
        return {}
    table = gguf.get_tensor_name_map(known[architecture], layers)

    def in_file(name: str) -> str | None:
        name = name.replace("language_model.", "")
        for spelling in (name, name.partition(".")[2], re.sub(r"_bias$", ".bias", name)):
            found = table.get_name(spelling, try_suffixes=(".weight", ".bias"))
            if found in port:
                return found
        return None

    return _matched(weights, in_file)


def _matched(weights: Iterable[str], in_port: Callable[[str], str | None]) -> dict[str, tuple[str, ...]]:
    matches = {}
    for weight in filter(is_for_text, weights):
        for parts in _spellings(weight):
            if all(found := [in_port(part) for part in parts]):
                matches[weight] = tuple(filter(None, found))
                break
    return matches


def _spellings(weight: str) -> Iterator[tuple[str, ...]]:
    """A stack of experts is a bare parameter in transformers, and a module's weight in a port."""
    for name in (weight, f"{weight}.weight"):
        yield (name,)
        for fused, parts in _FUSED.items():
            if fused in name:
                yield tuple(name.replace(fused, part) for part in parts)
