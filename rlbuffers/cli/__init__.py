"""Configuration files and commands."""
