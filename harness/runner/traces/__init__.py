"""Traces: what a port saves in a file, and what the reference writes for its author."""
