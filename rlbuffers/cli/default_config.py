"""The config that applies when none is named. It is here so that a wheel has it; configs/routing.toml is a copy."""

ROUTING = """\
# A fleet collects parcels on road maps of 8 to 20 towns. This is what `rlbuffers train` runs without a config.

[env]
id = "rlbuffers.recipes.routing:Routing"

[schema]
max_nodes = 20
max_edges = 94
max_length = 4  # vehicles, in the observation and in the action

[batch]
T = 16
B = 64

[sampler]
kind = "cpu"
seed = 0

[learner]
steps = 72_000
hidden = 32
layers = 3
learning_rate = 3e-3
epochs = 2
minibatch = 256
bucket = true
gamma = 0.8
lam = 0.85
entropy_weight = 0.025
value_weight = 0.1
eval_episodes = 500
"""
