"""The policy's half of the loop: following its changes, copying it to where it runs, and calling it.

Following and copying:
    tracker           the caller's one view of the policy, which makes each rollout's snapshot of it
    reach             everything that a policy can read: its objects, its arrays, and the globals that its code names
    pickling, arrays  a copy of the policy is an outline and, beside it, the contents of its arrays
    replica           that copy as a running policy, in a worker or in the caller
    module_globals    the plain values in the user's modules, which workers follow whoever reads them
    source_code       which of those are settings, and which the state of one process

Calling:
    actor             one call of the policy, and storing its answer
    server, cuda      the same for a `GpuSampler`, whose caller acts for all workers
    random_actions    what `policy=None` does
"""
