"""Checks any ATen op or compiled graph against the same call in fp64 on the CPU. This imports torch."""
