"""Checks any ATen op or compiled graph against the same call in fp64 on the CPU. This imports torch."""

from harness.ops.aten.capture import inputs_of
from harness.ops.aten.first_failure import FirstFailure
from harness.ops.aten.graphs import autograd_node, checking_graphs
from harness.ops.aten.host import storage_id, storage_of, switched_off, tensors_in, to_host
from harness.ops.aten.interpreter import function_of, run_nodes
from harness.ops.aten.kinds import decomposed, info_of, is_decomposed
from harness.ops.aten.mode import watching
