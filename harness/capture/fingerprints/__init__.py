"""Notices what happens to tensors between ops."""

from harness.capture.fingerprints.kernels import LENDING, between_ops, noting_launches, noting_methods
from harness.capture.fingerprints.ledger import OUTSIDE_WRITE, Ledger, Locate, Memory, can_follow_storages
from harness.capture.fingerprints.observing import Fingerprints
from harness.capture.fingerprints.sketches import elements_of, numpy_type, sketch_of
from harness.capture.fingerprints.storages import (
    BLOCK,
    as_tensor,
    block_fingerprints,
    fingerprint,
    parts_of,
    read,
)
