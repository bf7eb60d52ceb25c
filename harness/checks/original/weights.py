"""Pairs each weight of an original with the port's, a block at a time, and says which differ."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from torch import nn

from harness.checks.original.formats import Port
from harness.core import Finding, first_few
from harness.numerics import (
    TRANSPOSED,
    WeightMatch,
    WrongWeight,
    match_weight,
    precision_of,
    running_order,
    weights_finding,
)
from harness.workloads import BlockwiseModel, is_for_text
from harness.workloads.language import embedding_and_head
from reference import Stored, Tensor


class PortWeights:
    def __init__(self, original: BlockwiseModel, port: Port, progress: Callable[[float], None]) -> None:
        self.original, self._port = original, port
        embedding, head = embedding_and_head(original.module)
        self.embedding, self._tables = embedding.removesuffix(".weight"), (embedding, head)
        config = original.module.config.get_text_config()
        self._heads = [
            n for key in ("num_attention_heads", "num_key_value_heads") if (n := getattr(config, key, 0))
        ]
        self._names = dict(port.names)
        if head and head not in self._names and config.tie_word_embeddings and embedding in self._names:
            self._names[head] = self._names[embedding]
        self._matches: dict[str, list[WeightMatch]] = {}
        self._wrong: list[WrongWeight] = []
        self._lacking: dict[int | None, list[str]] = defaultdict(list)
        self.types: Counter[str] = Counter()
        """How many weights each type of quantisation holds."""
        self.fewest_bits = 32
        for done, layer in enumerate((None, *range(original.layers))):
            progress(done / (original.layers + 1))
            for name, tensor in (weights := original.weights(layer)).items():
                if is_for_text(name):
                    self._compare(name, tensor, layer, weights)
        self.wrong_layers = {x.layer for x in self._wrong}
        self.is_another_model = len(self._wrong) > len(self._matches) / 2
        """As far as its weights show. Its blocks then need no comparing."""
        paired = {part for name in self._matches for part in self._names[name]}
        self.unpaired: dict[int | None, list[str]] = {}
        """By block: the port's tensors that may hold a weight of the original that was not found."""
        for name in filter(is_for_text, port.tensors):
            if name not in paired and self._lacking.get(layer := port.layer_of(name)) and "rope_" not in name:
                self.unpaired.setdefault(layer, []).append(name)

    def _compare(self, name: str, tensor: Tensor, layer: int | None, beside: Mapping[str, Tensor]) -> None:
        parts = {part: self._port.tensors[part] for part in self._names.get(name, ())}
        heads = None if name in self._tables else self._heads
        pieces = _split(tensor, list(parts.values()))
        found = [
            match_weight(x, y, precision_of(y), heads)
            for x, y in zip(pieces, parts.values(), strict=False)
            if x.size == y.size or name in self._tables  # Only a vocabulary may be padded.
        ]
        if not (matches := list(filter(None, found))) or len(matches) < len(parts):
            self._lacking[layer].append(name)
            return
        self._matches[name] = matches
        for (part, stored), match in zip(parts.items(), matches, strict=True):
            if precision := precision_of(stored):
                self.types[precision.name] += stored.size
                self.fewest_bits = min(self.fewest_bits, precision.bits)
            is_linear = isinstance(self.original.module.get_submodule(name.rpartition(".")[0]), nn.Linear)
            if is_linear and match.layout and match.layout.words == TRANSPOSED:  # Every port keeps its rows.
                self._wrong.append(WrongWeight(name, part, layer, "It is transposed."))
            elif match.wrong and not any(x.in_port == part for x in self._wrong):
                others = (
                    x for x in beside if x != name and beside[x].shape == tensor.shape and match.error > 0.5
                )
                fits = (
                    x
                    for x in others
                    if (m := match_weight(beside[x], stored, precision, heads)) and not m.wrong
                )
                how = f"It holds the original's {other}." if (other := next(fits, None)) else match.wrong
                self._wrong.append(WrongWeight(name, part, layer, how))

    def of_port(self, layer: int | None) -> Mapping[str, Tensor]:
        """The port's values, in the original's layout. Where it has none, the original's own."""
        weights = {name: self.original.weights(layer)[name] for name in self._lacking.get(layer, ())}
        for name, matches in self._matches.items():
            if self.original.layer_of(name) == layer:
                shape, stored = self.original.shapes[name], [self._port.tensors[x] for x in self._names[name]]
                if len(stored) == 1:
                    weights[name] = matches[0].as_original(stored[0], shape)
                else:
                    parts = [
                        match.as_original(x, x.shape).read() for match, x in zip(matches, stored, strict=True)
                    ]
                    weights[name] = Stored(np.concatenate(parts, -min(2, len(shape))))
        return weights

    @property
    def may_be_rescaled(self) -> bool:
        """AWQ and its like move a factor from each norm into the quantised matrices that follow it."""
        kinds = {(x.layer, len(self.original.shapes[x.name]) > 1) for x in self._wrong}
        both = all({(layer, False), (layer, True)} <= kinds for layer in self.wrong_layers)
        return bool(self.types and kinds) and both and None not in self.wrong_layers

    def findings(self) -> list[Finding]:
        wrong = sorted(self._wrong, key=lambda x: running_order(x.layer, x.name == self._tables[0]))
        return [weights_finding(wrong, len(self._matches))] if wrong else []

    def hints(self, module: str) -> Iterator[str]:
        """What may explain a wrong result of that module."""
        layer = self.original.layer_of(module)
        if lacking := self._lacking.get(layer):
            yield f"No tensor was found for the original's {first_few(lacking)}."
        in_block = [name for name in self._matches if self.original.layer_of(name) == layer]
        by_layout = defaultdict(list)
        for name in in_block:
            for part, match in zip(self._names[name], self._matches[name], strict=True):
                if match.layout and (name.startswith(f"{module}.") or "order" in match.layout.words):
                    by_layout[match.layout.words].append(part)
        for words, parts in by_layout.items():
            yield f"The port stores {first_few(parts, 2)} {words}."


def _split(tensor: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """A fused weight, as the parts in which a port stores it. Empty if their shapes do not add up."""
    if len(parts) < 2:
        return [tensor]
    axis = -min(2, len(tensor.shape))
    ends = np.cumsum([part.shape[axis] for part in parts])
    return (
        list(map(Stored, np.split(tensor.read(), ends[:-1], axis))) if ends[-1] == tensor.shape[axis] else []
    )
