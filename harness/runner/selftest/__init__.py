"""`crosscheck selftest`: how often the checks miss a planted fault, or raise a false alarm."""
