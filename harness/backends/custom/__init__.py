"""A user's own engine, named as `module:Class`."""
