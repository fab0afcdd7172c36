"""One pool of worker processes, under the samplers, the vector environments and Ray's actors.

Each worker builds one object, its *handler*, and the caller calls that object's methods.

    pool, channel, messages     sending calls and gathering replies; how they travel; what they are
    process, fork_server        starting and ending one worker, as the caller sees it
    worker                      a worker's own main loop
    generators, imports         a worker's random generators, and keeping imports from reseeding them
    pickling, namespaces        how the user's script and closures reach a worker
    status, watchdog            what each worker is doing, and the thread that enforces `timeout`
    lifetime, descendants       ending a worker with its caller, and its child processes with it
    balance                     spreading workers over the cores, where none is spare for the caller
"""
