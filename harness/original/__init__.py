"""A port against its original, whose steps run in fp64 on the port's own values. This imports torch."""

from harness.original.findings import step_finding
from harness.original.quantised_modules import is_quantised, require_usable_original
from harness.original.simulation import PortSimulation
from harness.original.sites import INPUT, LOGITS, float_values, language_pass, recorded_sites
from harness.original.steps import Recomputed, Step, judge_steps
from harness.original.torch_model import Comparison, TorchPort
from harness.original.variants import known_variants, swap_gelu
