"""Filling rollouts.

A `Sampler` drives a `Collector`, which sends commands to each member of a pool: the caller itself, or worker processes.
A member is a `Station`, whose `Host` steps groups of environments. An `Actor` runs the policy, in each host or in the
caller's `Server`. Both sides go through `loop.run`.

The modules here are that spine. `envs` steps single environments, `vector` and `agents` adapt the other kinds, `policy`
follows and calls the policy, and `workers` has the processes.
"""
