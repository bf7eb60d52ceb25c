import sys
from pathlib import Path

# `python -m` puts the current folder first, where a user's `reference.py` or `reports/` would shadow ours.
if Path(sys.path[0]) == Path.cwd() != Path(__file__).resolve().parents[1]:
    del sys.path[0]

from crosscheck._cli import main

sys.exit(main())
