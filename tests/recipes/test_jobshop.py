import numpy as np
import pytest

from rlbuffers.recipes.jobshop import NODE_FEATURES, make_env, observe

pytest.importorskip("job_shop_lib")


def test_a_seed_fixes_the_instances_that_follow():
    def instances(seed):
        env = make_env()
        return [env.reset(seed=given)[0]["operations"].tolist() for given in (seed, None)]

    first = instances(1)
    assert first == instances(1) and first != instances(2) and first[0] != first[1]


@pytest.mark.parametrize("seed", range(4))
def test_legal_rows_point_at_their_operations_and_the_return_is_minus_the_makespan(seed):
    env, rng = make_env(), np.random.default_rng(seed)
    seen, total, done = observe(*env.reset(seed=seed)), 0, False
    shop = env.unwrapped
    while not done:
        assert seen["graph"]["nodes"].shape == (len(shop.job_shop_graph.nodes), NODE_FEATURES)
        node, job, machine = rng.choice(seen["legal"])
        operation = shop.dispatcher.next_operation(job)
        assert (operation.operation_id, operation.machine_id) == (node, machine)
        work = sum(later.duration for later in shop.instance.jobs[job][operation.position_in_job :])
        assert seen["graph"]["nodes"][node, 3:5] * 100 == pytest.approx([operation.duration, work])
        observation, reward, done, _, info = env.step((job, machine))
        seen, total = observe(observation, info), total + reward
    assert total == -shop.dispatcher.schedule.makespan()
    assert seen["legal"].shape == (0, 3) and seen["graph"]["links"].shape[1] == 2
