"""What `--fault` and `selftest` plant beneath an engine: in torch's dispatcher, or in a kernel's source.

No check is told of it. Only `catalogue` is imported outside a worker.
"""

from harness.faults.catalogue import FAULTS, Fault, Plant, find_fault
