"""Vector environments. `env` is Gymnasium's interface to a `team` of workers, each of which runs a `host`."""
