"""The steps of a `Replay`, linked into episodes. `native/twins/chain.py` says how the links work.

step_batch     checks what `extend`, `add` and `add_episode` are given; `autoreset` warns of one common mistake
appender       stores a batch of steps, and cuts and evicts episodes
streams        the open episode of each environment that writes
frame_stacks   stacked observations, stored as one frame a step
steps          reads steps, for a view
"""
