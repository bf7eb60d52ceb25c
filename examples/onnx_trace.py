"""Exports a language model to ONNX, runs it in ONNX Runtime, and saves a trace for Crosscheck to check.

    pip install transformers onnxruntime onnxscript
    python examples/onnx_trace.py distilbert/distilgpt2 onnx.safetensors
    crosscheck compare onnx.safetensors --model distilbert/distilgpt2

Each site is one more output of the ONNX graph, named after the module that computes it.
"""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "The ferry left the harbour at noon, and the gulls followed it out to sea. By the evening"
SITES = r".*\.\d+(\.\w*(attn|attention|mlp))?"
"""Each block, and its two halves."""


class WithSites(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.sites = [path for path, _ in model.named_modules() if re.fullmatch(SITES, path)]

    def forward(self, tokens):
        outputs = {}

        def keep(module, inputs, output):
            outputs[module] = output[0] if isinstance(output, tuple) else output

        modules = [self.model.get_submodule(path) for path in self.sites]
        hooks = [module.register_forward_hook(keep) for module in modules]
        logits = self.model(tokens, use_cache=False).logits
        for hook in hooks:
            hook.remove()
        return logits, *(outputs[module] for module in modules)


def main(name, trace):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    tokens = np.array([AutoTokenizer.from_pretrained(name)(PROMPT).input_ids])
    exported = WithSites(model).eval()
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        torch.onnx.export(exported, (torch.tensor(tokens),), path, input_names=["tokens"], verbose=False)
        results = onnxruntime.InferenceSession(path).run(None, {"tokens": tokens})
    save_file({"tokens": tokens, **dict(zip(["logits", *exported.sites], results, strict=True))}, trace)


if __name__ == "__main__":
    main(*sys.argv[1:])
