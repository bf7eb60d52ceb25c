"""Engines that are not ours: the `rwkv` package, transformers, and a user's own class."""
