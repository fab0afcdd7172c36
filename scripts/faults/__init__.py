"""Seeded faults in sampler workers, table writers and savers. `scripts/chaos` runs it; it needs Linux."""
