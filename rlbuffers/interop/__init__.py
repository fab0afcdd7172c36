"""Other libraries' interfaces. Each module imports its library; this package imports none."""
