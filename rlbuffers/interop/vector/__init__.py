"""Vector environments: `rb.VectorEnv`, and what it shares with Stable-Baselines3's `VecEnv`.

env, spaces, errors    Gymnasium's interface
options                the arguments that both interfaces take
pool                   the caller's side: it starts steps, resets and calls, and gathers their results
worker, recorder       a worker's side: `SingleEnvs` steps, and the recorder writes into shared memory
observations, infos    the batch of observations; packing infos, and batching them
pickling               quick copies of whatever cannot go through shared memory
sb3_calls              Stable-Baselines3's ways of reaching an environment
"""
