import subprocess
import sys

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from rlbuffers.recipes.routing import DRIVING_COST, Routing


def roads(observation):
    graph = observation["graph"]
    return dict(zip(map(tuple, graph.edge_links.tolist()), graph.edges[:, 0].tolist(), strict=True))


def test_it_follows_a_plain_model_of_its_rules():
    env, rng, sizes, endings = Routing(), np.random.default_rng(0), set(), set()
    for seed in range(150):
        observation, _ = env.reset(seed=seed)
        lengths, here = roads(observation), observation["positions"].tolist()
        parcels = set(np.flatnonzero(observation["graph"].nodes[:, 0]).tolist())
        towns = len(observation["graph"].nodes)
        sizes.add((towns, len(here)))
        assert len(lengths) == 5 * towns - 6 and parcels and not parcels & set(here)
        for step in range(1, 11):
            wanted = rng.integers(-1, towns + 1, len(here))
            moves = [(a, b if (a, b) in lengths else a) for a, b in zip(here, wanted.tolist(), strict=True)]
            here = [b for _, b in moves]
            expected = len(parcels & set(here)) - DRIVING_COST * sum(map(lengths.get, moves))
            parcels -= set(here)
            observation, reward, terminated, truncated, _ = env.step(wanted)
            assert observation in env.observation_space and observation["positions"].tolist() == here
            assert observation["graph"].nodes.tolist() == [[t in parcels, here.count(t)] for t in range(towns)]
            assert reward == pytest.approx(expected, abs=1e-5)
            assert (terminated, truncated) == (not parcels, bool(parcels) and step == 10)
            if terminated or truncated:
                endings.add(terminated)
                break
    assert {towns for towns, _ in sizes} == set(range(8, 21)) and {fleet for _, fleet in sizes} == {1, 2, 3, 4}
    assert endings == {True, False}


@pytest.mark.parametrize("towns", [(2, 3), (8, 20)])
def test_every_town_can_be_reached(towns):
    for seed in range(30):
        observation, _ = Routing(towns).reset(seed=seed)
        reached, count = {0}, len(observation["graph"].nodes)
        for _ in range(count):
            reached |= {b for a, b in roads(observation) if a in reached}
        assert len(reached) == count


def test_a_seed_fixes_the_map():
    first, again, other = (Routing().reset(seed=seed)[0] for seed in (1, 1, 2))
    assert data_equivalence(first, again, exact=True) and not data_equivalence(first, other)


def test_an_action_of_the_wrong_length_is_refused():
    (env := Routing(vehicles=(2, 2))).reset(seed=0)
    with pytest.raises(ValueError, match="each of 2 vehicles"):
        env.step(np.array([0]))


def test_the_environments_do_not_import_torch():
    code = "import sys, rlbuffers.recipes.routing, rlbuffers.recipes.jobshop; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
