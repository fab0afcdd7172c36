"""Environments of every kind, behind one `EnvSource`.

source                the interface, and the `Recorder` into which a source writes
single                Gymnasium's single environments, stepped one by one
vector/               Gymnasium's vector environments, with an adapter for each vendor
agents/               PettingZoo's parallel environments, each of which looks like one single environment
opening, factories    from `make_env` to sources. A new kind of environment is recognised in `opening`
schemas, seeds        what a source's values look like, and the seeds of its columns
attributes, copies    `call` and `set_attr`, and pickling an environment for a saved state
results               checks on what an environment returns
"""
