"""What each node of a ggml graph should compute. ggml is the tensor library of llama.cpp."""

from harness.ops.ggml.check import CheckedNode, NodeChecker
from harness.ops.ggml.graph import GraphPasses
from harness.ops.ggml.node import Kernels, Node, NodeTensor
from harness.ops.ggml.shortcuts import SHORTCUT_PHRASES, choices_for
