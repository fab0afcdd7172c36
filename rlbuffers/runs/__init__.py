"""Logs of runs, and the report that compares them."""
