"""Trains the byte-level model that ships as `rwkv7-text`. Not part of the installed package."""
