"""torch.compile is wrong on cpu in fp32. Exits 1 until that is fixed."""

import numpy as np
import torch

device = "cpu"

def inputs():
    x0 = torch.tensor(np.random.RandomState(0).randn(48)).to(torch.float32).to(device).reshape([6, 8])
    return [x0]


def f(x0):
    t5 = torch.ops.aten.slice.Tensor(x0, 0, 0, -1)
    t6 = torch.ops.aten.clone(t5)
    t7 = torch.ops.aten.slice.Tensor(x0, 0, 1, 9223372036854775807)
    t8 = torch.ops.aten.copy_(t7, t6)
    return []


given = inputs()
expected = (f(*given) + given)[0].cpu().double().numpy()  # In eager mode.
given = inputs()
result = torch.compile(f)(*given) + given
observed = result[0].cpu().double().numpy()
wrong = not np.allclose(observed, expected, rtol=0.0001, atol=1.1e-06, equal_nan=True)
print("observed:", observed)
print("expected:", expected)
raise SystemExit(1 if wrong else 0)
