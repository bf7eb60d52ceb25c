"""A compiled step of a toy recurrent model, which keeps its recent outputs by shifting rows in place."""

import torch

torch.manual_seed(0)
layer = torch.nn.Linear(8, 8)
history = torch.randn(6, 8)


@torch.compile
def step(x, history):
    y = torch.tanh(layer(x))
    history[1:] = history[:-1].clone()
    return y * torch.sigmoid(y)


with torch.no_grad():
    x = torch.randn(8)
    for _ in range(4):
        x = step(x, history)
        history[0] = x
print(history[:, 0].tolist())
