"""A model's weights on a device, and the forward pass that chains the stages."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness._engines.base import layer_of, within_block
from harness._engines.pytorch import stages, v4, v5, v6, v7
from harness._engines.pytorch.modes import prepare
from harness._engines.pytorch.stages import Trace, Weights
from reference._model import Model

VERSIONS = {"4": v4, "5.0": v5, "5.1": v5, "5.2": v5, "6": v6, "7": v7}

RESCALE_EVERY = 6
"""In fp16 the residual stream is halved after this many blocks, to keep it in range."""


@dataclass
class Memory:
    att_x: Tensor
    wkv: list[Tensor]
    ffn_x: Tensor


class Network:
    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype, mode: str) -> None:
        self.model, self.device, self.dtype = model, device, dtype
        self.version = VERSIONS[model.version]
        self.heads = model._sizes.get("heads", 1)
        self.rescale_every = RESCALE_EVERY if dtype == torch.float16 and self.version.RESCALES else 0

        self.ends: Weights = {}
        self.blocks: list[Weights] = [{} for _ in range(model.layers)]
        for name in model._tensors:
            layer = layer_of(name)
            if layer is None or ".ln0." in name:
                self.ends[name] = self._upload(name, 0)
            else:
                self.blocks[layer][within_block(name)] = self._upload(name, layer)

        self.embed, self.head = prepare(stages.embed, mode), prepare(stages.head, mode)
        self.project = prepare(self.version.project, mode)
        self.step = prepare(self.version.step, mode, by_position=False)
        self.attend = prepare(self.version.attend, mode)
        self.channel_mix = prepare(self.version.channel_mix, mode)

    def _upload(self, name: str, layer: int) -> Tensor:
        """Rounds on the host, a tile at a time, and only then moves."""
        source = self.model._tensors[name]
        wide = within_block(name) in self.version.WIDE_WEIGHTS
        host = torch.empty(source.shape, dtype=torch.float32 if wide else self.dtype)
        writes_residual = name.endswith(("att.output.weight", "ffn.value.weight"))
        halvings = layer // self.rescale_every if self.rescale_every and writes_residual else 0
        start = 0
        for tile in source.tiles():
            host[start : start + len(tile)] = torch.from_numpy(tile / 2**halvings)
            start += len(tile)
        return host.to(self.device)

    def new_state(self) -> list[Memory]:
        def no_token() -> Tensor:
            return torch.zeros(1, self.model.width, dtype=self.dtype).to(self.device)

        def no_history() -> list[Tensor]:
            parts = self.version.initial_state(self.model._sizes["att"], self.heads)
            return [part.to(self.device) for part in parts]

        return [Memory(no_token(), no_history(), no_token()) for _ in self.blocks]

    @torch.no_grad()
    def forward(self, tokens: Sequence[int], state: list[Memory], sites: Trace = None) -> Tensor:
        """Updates `state`, and fills `sites` if given. Nothing is read back, so nothing synchronises."""

        def new_trace() -> Trace:
            return None if sites is None else {}

        def record(prefix: str, t: Trace) -> None:
            if sites is not None and t is not None:
                sites.update({prefix + site: value for site, value in t.items()})

        t = new_trace()
        x = self.embed(torch.tensor(tokens).to(self.device), self.ends, t)
        record("", t)
        first = torch.empty_like(x)
        for layer, (w, memory) in enumerate(zip(self.blocks, state, strict=True)):
            before, during, middle, after = (new_trace() for _ in range(4))
            memory.att_x, inputs, kept, first = self.project(x, memory.att_x, first, self.heads, w, before)
            wkv = self._scan(inputs, memory, during)
            x = self.attend(x, wkv, kept, self.heads, self.model.group_norm_eps, w, middle)
            x, memory.ffn_x = self.channel_mix(x, memory.ffn_x, w, after)
            if self.rescale_every and (layer + 1) % self.rescale_every == 0:
                x = stages.keep("rescale", x / 2, after)
            for t in (before, during, middle, after):
                record(f"blocks.{layer}.", t)
        t = new_trace()
        logits = self.head(x, self.ends, t)
        record("", t)
        return logits

    def _scan(self, inputs: list[Tensor], memory: Memory, t: Trace) -> Tensor:
        outputs, states = [], []
        for row in zip(*(part.unbind() for part in inputs), strict=True):
            output, memory.wkv = self.step(list(row), memory.wkv)
            outputs.append(output)
            if t is not None:
                states.append(torch.stack(memory.wkv))
        if t is not None:
            t["att.state"] = torch.stack(states)
        return torch.stack(outputs)
