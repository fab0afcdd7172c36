"""`--short`, which keeps the suite within CI's time: no `slow` test, and the first half of each long run of seeds."""

from collections import defaultdict

_MANY_SEEDS = 12


def pytest_addoption(parser):
    parser.addoption("--short", action="store_true", help="leave out the slow tests, and half of the seeds")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--short"):
        return
    seeds = defaultdict(set)
    for item in items:
        seeds[_family(item)].add(_seed(item))
    kept, dropped = [], []
    for item in items:
        own = seeds[_family(item)]
        spare = len(own) >= _MANY_SEEDS and sum(seed < _seed(item) for seed in own) >= len(own) / 2
        (dropped if spare or item.get_closest_marker("slow") else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def _family(item):
    return item.nodeid.partition("[")[0]


def _seed(item):
    seed = item.callspec.params.get("seed") if hasattr(item, "callspec") else None
    return seed if isinstance(seed, int) else -1
