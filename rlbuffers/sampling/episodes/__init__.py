"""Playing whole episodes, for `collect_episodes` and `evaluate`.

They are played in *chunks*: short rollouts in which an environment stands idle when it has no episode to play.

dealer      the caller's side: which episodes each worker may start in a chunk
player      a worker's side: starting them as environments become free
assembler   putting the chunks' real rows together into one `Rollout`
arguments   the checks on `collect_episodes`, and each episode's seed and options
"""
