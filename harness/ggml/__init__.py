"""What each node of a ggml graph should compute. ggml is the tensor library of llama.cpp."""

from harness.ggml.check import CheckedNode, NodeChecker
from harness.ggml.graph import GraphPasses, Observer
from harness.ggml.node import Kernels, Node, NodeTensor
from harness.ggml.places import LAYER_OUTPUT, label_of_node, layer_of_node
from harness.ggml.settings import CACHE_TYPES, LlamaSettings, variable_notes
from harness.ggml.shortcuts import SHORTCUT_PHRASES, choices_for, why_unsupported
from harness.ggml.widen import write_widened
