"""The layer check: every step of the model, on its own inputs, against fp64."""
