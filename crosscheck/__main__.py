import sys

from crosscheck._cli import main

# `python -m` puts the current folder first, where a user's `reference.py` or `reports/` would shadow ours.
sys.path.append(sys.path.pop(0))
sys.exit(main())
