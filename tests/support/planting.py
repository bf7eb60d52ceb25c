"""Plants errors in the torch engine, so that they spread through the model as a real bug's errors would."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.backends.pytorch import stages, v4, v5, v6, v7
from harness.backends.pytorch.engine import TorchEngine


class Planted(TorchEngine):
    """Applies `change(row, position)` to each flattened position of one site, in the given streams."""

    def __init__(self, site, change, streams=None):
        super().__init__()
        self.site, self.change, self.streams = site, change, streams
        self.positions = {}

    def forward(self, stream, tokens, trace):
        start = self.positions.get(stream, 0)
        self.positions[stream] = start + len(tokens)
        if self.streams and stream not in self.streams:
            return super().forward(stream, tokens, trace)
        network, real_keep = self._network, stages.keep
        project, step = network.project, network.step
        layer, position = -1, start

        def changed(rows, first):
            flat = rows.reshape(len(rows), -1).clone()
            changed_rows = [self.change(row, first + index) for index, row in enumerate(flat)]
            return torch.stack(changed_rows).reshape(rows.shape)

        def keep(site, value, t):
            hit = self.site in (site, f"blocks.{layer}.{site}")
            return real_keep(site, changed(value, start) if hit else value, t)

        def counting_project(*args):
            nonlocal layer, position
            layer, position = layer + 1, start
            return project(*args)

        def planted_step(row, state):
            nonlocal position
            output, state = step(row, state)
            if self.site == f"blocks.{layer}.att.state":
                state = list(changed(torch.stack(state)[None], position)[0])
            position += 1
            return output, state

        with contextlib.ExitStack() as patches:
            for module in (stages, v4, v5, v6, v7):
                patches.enter_context(mock.patch.object(module, "keep", keep))
            patches.enter_context(mock.patch.multiple(network, project=counting_project, step=planted_step))
            return super().forward(stream, tokens, trace)


def one_element(position, element, amount):
    def change(row, at):
        if at == position:
            row[element] = row[element].float() + amount
        return row

    return change


class Replacing(TorchDispatchMode):
    """Replaces ATen ops, by name, beneath the engine."""

    def __init__(self, **replacements):
        super().__init__()
        self.replacements = replacements

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.replacements.get(func.overloadpacket.__name__, func)(*args, **(kwargs or {}))
