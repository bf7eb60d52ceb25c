"""What each op should compute, and cases to call it with. Only `aten` imports torch."""
