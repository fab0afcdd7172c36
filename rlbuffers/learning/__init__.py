"""Feeding an optimizer: advantages, minibatches, and reductions that ignore padding."""
