"""Filling rollouts.

A `Sampler` drives a `Collector`, which drives one `Host` in each member of a pool: the caller itself, or worker
processes. A host steps `EnvGroup`s. An `Actor` runs the policy, in each host or in the caller's `Server`.
Both sides go through `loop.run`.
"""
