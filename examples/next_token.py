"""Uses the fp64 reference by itself, as the author of a port would: python examples/next_token.py [MODEL]"""

import sys

import reference

model = reference.load(sys.argv[1] if len(sys.argv) > 1 else "rwkv7-tiny")
logits, state = reference.forward(model, [34, 105])
logits, state = reference.forward(model, [110], state=state)
for token in logits[-1].argsort()[::-1][:5]:
    print(f"{token:6d} {logits[-1, token]:.12f}")
