"""A served table: the actor that holds it, its clients, and its checkpoint."""
