"""The workers of a `RaySampler`. Each Ray actor holds a `ProcessPool`, and the caller sees all of them as one pool.

pool            that one pool, which shares calls out among the actors and gathers their reports
client, actor   one actor as the caller sees it, and the actor itself
messages        the requests and reports between those two
stand_ins       how a call that refers to shared memory reaches a worker on another node
policy_updates  how an actor's copy of the policy is kept up to date
transfer        how a rollout's columns come back
"""
