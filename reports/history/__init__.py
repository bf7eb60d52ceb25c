"""The pages of a nightly history, and what `crosscheck nightly` prints."""
