"""Turns a preset's name, a file, a folder or a hub id into a `Model`."""
