"""The nightly history: what is stored of each night, and what changed from one to the next."""

from harness.history.changes import latest_nights, latest_results
from harness.history.identity import WORK_FIELDS
from harness.history.nightly import NightlyOptions, Reporter, run_nightly
from harness.history.records import Change, Event, Point, Review, Track
from harness.history.store import RUNS, moment
