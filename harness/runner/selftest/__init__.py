"""`crosscheck selftest`: how often the checks catch a planted fault, and how often they cry wolf."""
