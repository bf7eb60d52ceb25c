"""Keeps each candidate in a process of its own: drivers abort and hang, and engines change global flags.

The parent makes one call at a time and waits for the answer, so it knows the phase of any failure, and
nothing of ours runs while a candidate is being timed. Calls and answers are pickled over pipes.
"""

READY = b"crosscheck worker ready\n"
"""Ends whatever Python's start-up printed to the pipe."""


class WorkerBug(Exception):
    """Crosscheck's own code failed in the worker. The argument is the traceback."""
