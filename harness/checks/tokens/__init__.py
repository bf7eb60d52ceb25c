"""The token check: every token that the device picks must be one that its logits allow."""
