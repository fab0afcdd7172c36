"""Minari's datasets: a reader for each of its storages, their metadata, and a writer."""
