"""Checks any ATen op or compiled graph against the same call in fp64 on the CPU. This imports torch."""

from harness.capture.callsite import Callsite, in_nested_backward, path_in, running_functions
from harness.capture.fingerprints import can_follow_storages
from harness.capture.first_failure import FirstFailure
from harness.capture.graphs import checking_graphs
from harness.capture.host import map_lists, storage_id, storage_of, switched_off, tensors_in, to_cpu, to_host
from harness.capture.interpreter import TracedGraph, function_of, run_nodes
from harness.capture.kernels import (
    Kernel,
    KernelCall,
    ReferenceFailed,
    built_in_reference,
    call_kernel,
    key_of_op,
    name_of,
    named_operands,
    op_name,
    register_reference,
    require_launcher,
    unused_references,
    using_references,
    waiting,
    with_operands,
)
from harness.capture.kinds import decomposed, info_of, is_decomposed
from harness.capture.mode import Watch, watching
from harness.capture.observer import OnVerdict
from harness.capture.recorder import CallRecorder
from harness.capture.replay import is_pure, wide_dtype
from harness.capture.saving import inputs_of
from harness.capture.whole_calls import autograd_node, next_node_number
from harness.capture.whole_check import Listener, listening
