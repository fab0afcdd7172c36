"""Keeping experience, and drawing from it."""
