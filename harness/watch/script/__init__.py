"""`crosscheck watch`: runs a script in a process of its own, and watches it there."""
