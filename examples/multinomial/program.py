"""Samples from a toy language model with top-k, keeping the probabilities in fp16."""

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(50277, 16), torch.nn.Linear(16, 50277)).half()
tokens = torch.arange(64)
with torch.inference_mode():
    logits = model(tokens)
    logits = logits.masked_fill(logits < logits.topk(40).values[:, -1:], -torch.inf)
    probabilities = logits.softmax(-1)
    samples = torch.cat([torch.multinomial(probabilities, 1) for _ in range(64)], 1)
print(samples[0, :8].tolist())
