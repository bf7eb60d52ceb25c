"""Checks a run by its logits alone. The layer, token and speed checks all use this."""
