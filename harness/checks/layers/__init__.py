"""The layer check: compares every step of the model, on its own inputs, with the reference."""
