"""The backends, one folder each. `base.py` has the interface, and `registry.py` lists them."""
