"""Feeds tokens to a language model as `generate` does, and reads its activations and its cache by token."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.core import EngineFailure
from harness.modules import floats_in, recording_outputs

_CACHE_NAMES = ("past_key_values", "cache", "cache_params", "state")


@dataclass
class Stream:
    """One sequence of tokens, or one batch."""

    cache: Any = None
    length: int = 0


def is_recurrent(module: Any) -> bool:
    kinds = getattr(module.config.get_text_config(), "layer_types", None) or ()
    has_state = any("linear" in kind or "attention" not in kind for kind in kinds)
    return has_state or bool(getattr(module, "_is_stateful", False))


def read_tokens(module: Any, tokens: Sequence[int], stream: Stream) -> Tensor:
    """Returns every token's logits."""
    return read_batch(module, [tokens], stream)[0]


def read_batch(
    module: Any, batch: Sequence[Sequence[int]], stream: Stream, call: Callable[..., Any] | None = None
) -> Tensor:
    """For sequences of one length. `call` runs the model, if that is not just calling `module`."""
    length = len(batch[0])
    if stream.length and length > 1 and is_recurrent(module):
        steps = ([tokens[at : at + 1] for tokens in batch] for at in range(length))
        return torch.cat([read_batch(module, step, stream, call) for step in steps], 1)
    accepted, end = _parameters(type(module).forward), stream.length + length
    name = next((name for name in _CACHE_NAMES if name in accepted), _CACHE_NAMES[0])
    inputs = {"input_ids": torch.tensor(list(map(list, batch)))}
    if "attention_mask" in accepted and not is_recurrent(module):
        inputs["attention_mask"] = torch.ones(len(batch), end, dtype=torch.int64)
    if "cache_position" in accepted:
        inputs["cache_position"] = torch.arange(stream.length, end)
    inputs = {key: x.to(module.device) for key, x in inputs.items()}
    with torch.no_grad():
        output = (call or module)(**inputs, **{name: stream.cache}, use_cache=True, return_dict=True)
    if (cache := getattr(output, name, None)) is None:
        raise EngineFailure.unsupported(
            f"could not be checked: {type(module).__name__} returns no cache. Use crosscheck.check_model, "
            "or run its script under `crosscheck watch`."
        )
    stream.cache, stream.length = cache, end
    return output.logits


@functools.cache
def _parameters(forward: Callable[..., Any]) -> Collection[str]:
    return inspect.signature(forward).parameters


@contextlib.contextmanager
def recording_rows(module: Any, tokens: int, record: Callable[[str, Tensor], None]) -> Iterator[set[str]]:
    """Gives `record` the output of each module that has a row for each token, as those rows.

    After the block, the set holds the modules that ran more than once. Their rows may be any tokens'.
    """
    calls: Counter[str] = Counter()
    repeated: set[str] = set()

    def record_rows(name: str, y: Tensor) -> None:
        calls[name] += 1
        if y.dim() > 1 and (y.shape[:-1] == (tokens,) or (y.dim() > 2 and y.shape[:2] == (1, tokens))):
            record(name, y)

    with recording_outputs(module, record_rows):
        yield repeated
    repeated.update(name for name, count in calls.items() if count > 1)


def cache_rows(stream: Stream, tokens: int) -> dict[int, Tensor]:
    """For each layer, on the CPU: what its cache holds of the latest tokens, as a row for each.

    A sliding window may have dropped the first of them. A recurrent state counts as the last one's row.
    """
    rows = {}
    for number, layer in enumerate(_layers(stream.cache)):
        pair = floats_in(
            layer if isinstance(layer, tuple) else [getattr(layer, x, None) for x in ("keys", "values")]
        )
        if pair and all(x.dim() == 4 for x in pair):
            rows[number] = torch.cat([x[0, :, -tokens:].cpu().transpose(0, 1).flatten(1) for x in pair], 1)
        elif states := floats_in(getattr(layer, "recurrent_states", None)):
            rows[number] = torch.cat([x.cpu().flatten() for x in states])[None]
    return rows


def cache_size(stream: Stream) -> int:
    """How many values the next token reads."""
    layers = (layer if isinstance(layer, tuple) else vars(layer) for layer in _layers(stream.cache))
    return sum(x.numel() for layer in layers for x in floats_in(layer))


def _layers(cache: Any) -> Sequence[Any]:
    """Releases before 4.54 have no `layers`, and may keep tuples."""
    return getattr(cache, "layers", None) or getattr(cache, "to_legacy_cache", lambda: ())()
