"""The pages of a nightly history, and what `crosscheck nightly` prints."""

from reports.history.nightly import print_night, write_history
