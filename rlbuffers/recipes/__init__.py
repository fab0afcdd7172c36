"""Short reference learners, and the built-in environment."""
