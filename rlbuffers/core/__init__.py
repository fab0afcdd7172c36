"""Errors, and the containers that every buffer is made of."""
