"""Checks a new folder against the user's own model, before the folder appears."""
