"""RWKV-4 on tinygrad's OpenCL device, as an engine that Crosscheck can check.

    pip install tinygrad
    crosscheck run --engine examples/tinygrad_rwkv.py:Rwkv4 --model rwkv4-tiny --dtype fp32

tinygrad needs a system OpenCL driver, such as Debian's pocl-opencl-icd.
"""

from importlib import metadata

import numpy as np
from tinygrad import Tensor, TinyJit


class Rwkv4:
    device = "opencl"
    version = f"tinygrad {metadata.version('tinygrad')}"

    def __init__(self, weights, device, dtype):
        if "blocks.0.att.time_first" not in weights or "blocks.0.att.ln_x.weight" in weights:
            raise NotImplementedError("this example is RWKV-4 only.")
        if not device.startswith("opencl") or dtype != "fp32":
            raise NotImplementedError("this example runs on OpenCL in fp32 only.")
        self.target = device.replace("opencl", "CL")
        self.embedding = weights["emb.weight"]
        self.w = {name: self.upload(weights[name]) for name in weights if name != "emb.weight"}
        self.layers = sum(name.endswith(".ln1.weight") for name in weights)
        self.step = TinyJit(self.one_token)

    def upload(self, values):
        return Tensor(values, device=self.target).realize()

    def forward(self, tokens, state, record):
        if state is None:
            state = np.zeros((self.layers, 5, self.embedding.shape[1]), np.float32)
            state[:, 3] = -1e30
        rows = []
        for token in tokens:
            outputs = self.step(self.upload(self.embedding[token]), self.upload(state))
            rows.append([output.numpy() for output in outputs])
            state = rows[-1][1]
        logits, states, residuals = map(np.stack, zip(*rows, strict=True))
        if record:
            for layer in range(self.layers):
                record(f"blocks.{layer}.att.state", states[:, layer, 1:4])
                record(f"blocks.{layer}.att.residual", residuals[:, layer, 0])
                record(f"blocks.{layer}.ffn.residual", residuals[:, layer, 1])
        return logits, state

    def one_token(self, x, state):
        x = self.norm("blocks.0.ln0", x)
        new_state, residuals = [], []
        for layer in range(self.layers):
            att_x, a, b, p, ffn_x = (state[layer, row] for row in range(5))
            att, ffn = f"blocks.{layer}.att", f"blocks.{layer}.ffn"

            now = self.norm(f"blocks.{layer}.ln1", x)
            r, k, v = (self.project(att, name, now, att_x) for name in ("receptance", "key", "value"))
            boosted = self.w[f"{att}.time_first"] + k
            old, new, _ = scaled_exps(p, boosted)
            wkv = (old * a + new * v) / (old * b + new)
            old, new, p = scaled_exps(p - self.w[f"{att}.time_decay"].exp(), k)
            middle = (x + self.w[f"{att}.output.weight"] @ (r.sigmoid() * wkv).contiguous()).contiguous()

            later = self.norm(f"blocks.{layer}.ln2", middle)
            hidden = self.project(ffn, "key", later, ffn_x).relu().square().contiguous()
            gate = self.project(ffn, "receptance", later, ffn_x).sigmoid()
            x = (middle + gate * (self.w[f"{ffn}.value.weight"] @ hidden)).contiguous()
            new_state.append(Tensor.stack(now, old * a + new * v, old * b + new, p, later).contiguous())
            residuals.append(Tensor.stack(middle, x).contiguous())
        logits = self.w["head.weight"] @ self.norm("ln_out", x)
        return logits.realize(), Tensor.stack(*new_state).realize(), Tensor.stack(*residuals).realize()

    def norm(self, name, x):
        return (x.layernorm(eps=1e-5) * self.w[f"{name}.weight"] + self.w[f"{name}.bias"]).contiguous()

    def project(self, part, name, now, last):
        mix = self.w[f"{part}.time_mix_{name[0]}"]
        return (self.w[f"{part}.{name}.weight"] @ (now * mix + last * (1 - mix))).contiguous()


def scaled_exps(p, q):
    """exp(p) and exp(q), both divided by the larger, and the logarithm of that."""
    largest = p.maximum(q)
    return (p - largest).exp(), (q - largest).exp(), largest
