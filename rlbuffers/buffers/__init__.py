"""Memory: arenas, allocation, views of them in other forms, and rollouts."""
