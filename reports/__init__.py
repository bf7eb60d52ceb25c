"""Turns results into text for people. Nothing here is public."""
