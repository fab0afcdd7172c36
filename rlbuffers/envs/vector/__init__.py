"""Gymnasium's vector environments, each of which steps a block of columns in a single call.

source       the `EnvSource`, for every autoreset mode
vendors      what differs between libraries: seeds, partial resets and infos
infos        taking one environment's info from a batch, and keeping its values exact
same_step    what same-step mode can lose of an episode's last step
layers       looking between the wrappers, without changing them
"""
