"""The nightly history: what is stored of each night, and what changed from one to the next."""
