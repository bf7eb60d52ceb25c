"""The layer check for a port of a transformers model: a trace, or a run in MLX. This imports torch."""

from harness.checks.layers.language import window_for
from harness.checks.ports.blocks import site_reader
from harness.checks.ports.check import PortCheck
