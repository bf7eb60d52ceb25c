"""Results and findings, their storage, dtypes, and the one rule for verdict and exit status.

`crosscheck --help` imports this package, and so does a program that has its own `reference` module. So it
imports NumPy, cattrs and `reference` only inside functions.
"""
