"""Where a node is in the model, as far as llama.cpp's names show that."""

import re

from harness.ggml.node import Node

LAYER_OUTPUT = re.compile(r"l_out-(\d+)")
_LAYER = re.compile(r"^blk\.(\d+)\.|^cache_\w+_l(\d+)|^[\w.]+-(\d+)\b")


def layer_of_node(node: Node, previous: int | None) -> int | None:
    """Most nodes of RWKV have no name of their own. Such a node is in the layer of the one before it."""
    weights = [x.owner for x in node.sources if x and x.kind == "weight"]
    if any(not name.startswith(("blk.", "rope_")) for name in weights) or node.name.startswith("result_"):
        return None
    caches = [x.owner for x in (node.result, *node.sources) if x and x.kind == "cache"]
    match = next(filter(None, map(_LAYER.match, (*weights, *caches, node.name))), None)
    return int(match[match.lastindex or 0]) if match else previous


def label_of_node(node: Node, layer: int | None) -> str:
    weight = next((f"weight {x.owner}, {x.type}" for x in node.sources if x and x.kind == "weight"), None)
    where = weight or (None if layer is None or node.name.endswith(f"-{layer}") else f"layer {layer}")
    return f"{node.name} ({where})" if where else node.name
