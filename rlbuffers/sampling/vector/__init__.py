"""Gymnasium vector environments as a sampler's source: each one steps a block of columns in a single call."""
