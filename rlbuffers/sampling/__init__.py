"""Filling rollouts.

The path of a step, from the top:
    sampler, samplers       the interface, and the three kinds
    collector               one set of environments with its storages: the training ones, or an evaluation's
    worker                  `RolloutWorker`, which runs beside some environments, in the caller or in a worker process
    loop                    the one loop: act, then step the environments, until the stop rule says so
    recorder, actions       writing what the environments return into a storage, and reading their actions from it
    policy/                 following, copying and calling the policy

Beside it:
    worker_groups           a collector's workers, and replacing those that fail
    evaluation, stream      `evaluate`, and the thread of `stream`
    backlog                 rectangular rollouts from vector environments whose columns lag
    state, old_paths        `state_dict`, and the modules that earlier states name
    spec, arguments, limits `BatchSpec`, and checks on what a sampler is given
"""

from rlbuffers.sampling import old_paths as old_paths
