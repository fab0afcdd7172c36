"""Seeded faults in sampler workers, table writers and savers. `scripts/chaos` runs it; it needs Linux.

A seed fixes the faults, but not how processes interleave. What must hold in each scenario:

- workers: every row is real, the other columns equal a `SerialSampler`'s, and replay truncates the cuts. Without
  restarts, the error is prompt and names the environment.
- episodes: whole episodes equal a `SerialSampler`'s, and each move reaches a replay once, but for the open move of a
  game that was cut.
- tables: nobody blocks, a stopped holder is named in the timeout, no row is torn or lost, and the probabilities are
  right.
- updates: each row is wholly old or new, no finished update is lost, a `clear` leaves every row or none, and no key is
  used again.
- savers: the folder loads as the earlier save or the new one.
"""
