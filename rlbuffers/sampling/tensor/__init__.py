"""`TensorSampler`: rollouts of one batched simulator, which stay on its device.

| file | |
|---|---|
| `sampler.py` | the interface |
| `simulator.py` | the simulator's conventions: spaces, kind of array, resets |
| `recorder.py` | the rollout's memory, and the two phases of a step |
| `fields.py` | tensors for a schema, and checked writes to them |
| `step.py`, `random_actions.py` | what the policy sees, and what `policy=None` does |
| `episodes.py` | whole episodes, in waves |
"""
