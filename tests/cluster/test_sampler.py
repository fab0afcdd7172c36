"""`RaySampler` against the local samplers, and through failures."""

import os
import re
import signal
import time
from functools import partial

import numpy as np
import psutil
import pytest

import rlbuffers as rb
from tests.cluster.kit import GRAPHS, Growing, PerNode, actor_of, bytes_sent_to, job, nothing_reserved, until
from tests.sampling.kit import NUMBER, SCHEMA, Constant, Counting, Faulty, Walk, remembering, uniform, whole

WALKS = {"schema": {**SCHEMA, "state": NUMBER}, "seed": 3}


def test_two_nodes_match_a_serial_sampler_and_the_loss_of_one_is_outlived(cluster):
    # Ray gives each node an actor, and the third to the one that has more left.
    node, spec, policy = cluster.add_node(cpus=32), rb.BatchSpec(48, 7), PerNode(np.ones(500_000))
    options = {"schema": GRAPHS, "seed": 5, "stagger": 3}
    with (
        rb.SerialSampler(Growing, policy, spec, **options) as serial,
        rb.RaySampler(Growing, policy, spec, actors=3, workers=1, on_failure="restart", **options) as sampler,
    ):
        assert sampler.schema == serial.schema
        sent = []
        for weight in (2, 2, 3, 3):
            policy.weights[-1], before = weight, bytes_sent_to(node)
            assert whole(sampler.collect()) == whole(serial.collect())
            sent.append(round((bytes_sent_to(node) - before) / policy.weights.nbytes, 1))
        assert sent == [1, 0, 1, 0]  # once for the node's two actors, and only when changed

        seeds, stream, expected = sampler.get_attr("seed"), sampler.stream(), serial.stream()
        assert whole(next(stream)) == whole(next(expected))
        sampler.get_attr("seed")  # which waits for the rollout ahead
        node.kill()
        assert whole(next(stream)) == whole(next(expected))
        rollout, unharmed = next(stream), next(expected)
        lost = sorted(b for restart in rollout.restarts for b in restart.envs)
        kept = [b for b in range(spec.B) if b not in lost]
        assert len(rollout.restarts) == 2 and all(node.address in restart.cause for restart in rollout.restarts)
        assert rollout.index == 6 and rollout.samples.first[0, lost].all()
        assert whole(rollout, kept) == whole(unharmed, kept)
        assert len({*seeds, *sampler.get_attr("seed")}) == spec.B + len(lost)

        # The replaced columns are what their new seeds give, and not a copy of anything earlier.
        for b in lost:
            first, _ = Growing().reset(sampler.get_attr("seed")[b])
            np.testing.assert_array_equal(
                rb.unpad(rollout.samples.observation[0, b])["graph"]["nodes"], first["graph"]["nodes"]
            )
        later = next(stream)
        assert not later.restarts and whole(later, kept) == whole(next(expected), kept)
    until(nothing_reserved)


@pytest.mark.slow
def test_a_lost_node_is_raised_unless_there_is_room_to_restart(cluster):
    node = cluster.add_node(cpus=2)
    far = partial(rb.RaySampler, Walk, remembering, rb.BatchSpec(4, 2), workers=1, resources={"far": 1}, **WALKS)
    with far() as raising, far(on_failure="restart") as restarting:
        assert (raising.actors, raising.collect().index) == (1, 0)
        node.kill()
        with pytest.raises(rb.WorkerError, match=rf"envs \[0, 1\].* on {node.address}\) was lost"):
            raising.collect()
        with pytest.raises(rb.ClusterError, match=r"cannot be replaced\. 1 actor\(s\) need 1 CPU and 1 far"):
            restarting.collect()
        for sampler in (raising, restarting):
            with pytest.raises(rb.RLBuffersError, match="closed by an earlier"):
                sampler.collect()


def test_every_method_agrees_with_a_serial_sampler(cluster):
    spec = rb.BatchSpec(6, 7)
    with (
        rb.SerialSampler(Walk, remembering, spec, **WALKS) as serial,
        rb.RaySampler(Walk, remembering, spec, actors=2, workers=2, **WALKS) as sampler,
    ):

        def both(use):
            result = use(sampler)
            assert result == use(serial)
            return result

        def streamed(each):
            stream = each.stream()
            return [whole(next(stream)) for _ in range(4)]

        both(lambda each: whole(each.collect()))
        both(lambda each: each.evaluate(9) + each.evaluate(1, make_env=Counting, policy=uniform))
        both(lambda each: each.set_attr("length", list(range(10, 17))))
        both(lambda each: (each.get_attr("length"), whole(each.collect())))
        both(streamed)
        ours, theirs = sampler.state_dict(), serial.state_dict()
        expected = both(streamed)
        assert sampler.load_state_dict(theirs).exact and serial.load_state_dict(ours).exact
        assert both(streamed) == expected
        both(lambda each: (each.reset(8), whole(each.collect())))
        both(lambda each: each.set_policy(lambda step: rb.Decision(uniform(step), {"steps": step.state}, step.state)))
        both(lambda each: whole(each.collect()))

        with pytest.raises(rb.WorkerError, match="env 0 raised AttributeError"):
            sampler.call("missing")
        with pytest.raises(rb.WorkerError, match="env 1 raised KeyError"):
            sampler.evaluate(2, make_env=[partial(Counting, 10**9), partial(Faulty, "step", "raise")])
        with pytest.raises(rb.ConfigError, match="cannot be pickled"):
            sampler.set_attr("length", (each for each in ()))
        both(lambda each: whole(each.collect()))

        workers = set(sampler.call("pid"))
        processes = [psutil.Process(pid) for pid in {*workers, *map(actor_of, workers)}]
        assert len(processes) == 6
        errors = []
        for each in (sampler, serial):
            each.set_policy(
                lambda step: rb.Decision(
                    [["x"] if b == 5 else 0 for b in step.env_id], {"steps": step.state}, step.state
                )
            )
            with pytest.raises(rb.SchemaError) as caught:
                each.collect()
            errors.append(str(caught.value))
        assert errors[0] == errors[1] and "env 5" in errors[0]
    until(lambda: nothing_reserved() and not any(process.is_running() for process in processes))


@pytest.mark.filterwarnings("ignore:Env .* steps ahead")
@pytest.mark.slow
def test_vector_environments_are_shared_out_whole(cluster):
    import gymnasium as gym

    def make_env():
        env = gym.vector.SyncVectorEnv([partial(gym.make, "CartPole-v1", max_episode_steps=11)] * 2)
        env.resets_partially = False  # so that a rollout takes several commands
        return env

    arguments = make_env, lambda step: (step.random()[:, 0] < 0.5).astype(int), rb.BatchSpec(9, 6)
    with (
        rb.SerialSampler(*arguments, seed=0) as serial,
        rb.RaySampler(*arguments, seed=0, actors=3, workers=2, resources={"CPU": 1}) as sampler,
    ):
        assert sampler.actors == 2
        assert [whole(sampler.collect()) for _ in range(4)] == [whole(serial.collect()) for _ in range(4)]
        assert whole(next(sampler.stream())) == whole(next(serial.stream()))
        assert sampler.evaluate(7) == serial.evaluate(7)


@pytest.mark.slow
def test_workers_and_actors_that_die_or_stop_are_replaced_with_fresh_seeds(cluster):
    spec = rb.BatchSpec(5, 6)
    with (
        rb.SerialSampler(Walk, remembering, spec, **WALKS) as serial,
        rb.RaySampler(
            Walk, remembering, spec, actors=2, workers=2, timeout=2, on_failure="restart", **WALKS
        ) as sampler,
    ):
        sampler.set_attr("mark", list("abcdef"))
        tags = sampler.get_attr("tag")
        for victim, number, envs, cause in [
            (int, signal.SIGKILL, [5], "SIGKILL"),
            (int, signal.SIGSTOP, [5], "timed out"),
            (actor_of, signal.SIGKILL, [4, 5], "was lost"),
            (actor_of, signal.SIGSTOP, [4, 5], "was silent"),
        ]:
            worker = psutil.Process(sampler.call("pid")[5])
            os.kill(victim(worker.pid), number)
            rollout, expected = sampler.collect(), serial.collect()
            assert [b for restart in rollout.restarts for b in restart.envs] == envs
            assert cause in rollout.restarts[0].cause and rollout.samples.first[0, envs].all()
            assert whole(rollout, slice(4)) == whole(expected, slice(4))
            assert (rollout.samples.observation[0, envs, 1:] == 0).all()
            tags += rollout.samples.observation[0, envs, 0].tolist()
            until(lambda worker=worker: not worker.is_running())
        assert len(set(tags)) == len(tags) and sampler.get_attr("mark") == list("abcdef")


@pytest.mark.slow
def test_in_a_stream_an_actor_goes_on_before_the_last_rollout_is_in_and_failures_leave_no_hole(cluster, tmp_path):
    T = 3

    class Relay(Counting):
        """Env 1 cannot end a rollout before env 0 has begun the next. Then it has an accident, if one is due."""

        def __init__(self, column):
            super().__init__(10**6)
            self.column = column

        def step(self, action):
            if self.column == 0:
                (tmp_path / f"reached {self.steps // T}").touch()
            elif self.column == 1 and self.steps % T == T - 1:
                index = int(action) + 1 if action or self.steps > T else 0  # the policy is one version behind
                until((tmp_path / f"reached {index + 1}").exists)
                for accident in tmp_path.glob(f"{index} *"):
                    accident.unlink()
                    os.kill(actor_of(os.getpid()) if "actor" in accident.name else os.getpid(), signal.SIGKILL)
            return super().step(action)

    for accident in ("2 worker", "4 actor"):
        (tmp_path / accident).touch()
    policy, envs = Constant(0), [partial(Relay, column) for column in range(2)]
    with rb.RaySampler(envs, policy, rb.BatchSpec(T, 2), actors=2, schema=SCHEMA, on_failure="restart") as sampler:
        stream = sampler.stream()
        for index, since in enumerate([0, 1, 0, 1, 0, 1]):
            policy.value = index
            rollout = next(stream)
            assert (rollout.index, len(rollout.restarts)) == (index, index in (2, 4))
            assert (rollout.samples.action == max(index - 1, 0)).all()
            assert rollout.samples.observation[0, :, 1].tolist() == [index * T, since * T]
        (tmp_path / "reached 7").touch()


@pytest.mark.slow
def test_a_failure_is_raised_while_another_worker_hangs(cluster):
    envs = [partial(Faulty, "step", "hang"), partial(Faulty, "step", "raise")]
    sampler = rb.RaySampler(envs, uniform, rb.BatchSpec(4, 2), actors=1, schema=SCHEMA)
    with pytest.raises(rb.WorkerError, match=r"(?s)env 1 raised KeyError: 'boom'.*belongs to actor 0 \(pid \d+ on 10"):
        sampler.collect()
    until(nothing_reserved)


def test_resources_that_cannot_be_met_are_an_error_and_not_a_wait(cluster, monkeypatch):
    import ray

    start = partial(rb.RaySampler, Walk, None, rb.BatchSpec(2, 16), schema=SCHEMA)
    for options, words in [
        (
            {"actors": 5},
            "5 actor(s) need 1 CPU each, but the cluster's 1 live node(s), with 4 CPU in all, have room for 4",
        ),
        ({"workers": 5}, "need 5 CPU each"),
        ({"resources": {"GPU": 1}}, "with 4 CPU and 0 GPU in all"),
    ]:
        with pytest.raises(rb.ClusterError, match=re.escape(words)):
            start(**options)
    monkeypatch.setattr("rlbuffers.cluster.placement._SETTLING", 0.5)
    others = ray.util.placement_group([{"CPU": 4}])
    assert others.wait(30)
    with pytest.raises(rb.ClusterError, match="no such room free"):
        start(workers=1)
    signal.signal(signal.SIGALRM, lambda *_: ray.util.remove_placement_group(others))
    signal.alarm(1)
    with start(workers=1, wait=60) as sampler:
        assert sampler.collect().index == 0
    until(nothing_reserved)


@pytest.mark.parametrize("ending", ["exit", "interrupt", "kill", "shutdown"])
@pytest.mark.slow
def test_a_script_that_ends_in_a_stream_leaves_nothing(cluster, ending):
    script = job(f"""
        import os, sys, time
        class Slow:
            def reset(self, seed=None): return 0.0, {{}}
            def step(self, action): return time.sleep(0.01) or 0.0, 0, False, False, {{}}
            def pid(self): return os.getpid()
        schema = dict.fromkeys(["observation", "action"], rb.Array(()))
        sampler = rb.RaySampler(Slow, lambda step: step.prev_reward, rb.BatchSpec(30, 1), schema=schema)
        pid, stream = sampler.call("pid")[0], sampler.stream()
        next(stream)
        print(pid, flush=True)
        if {ending == "shutdown"}:
            import ray
            sampler.call("pid")
            ray._private.auto_init_hook.auto_init_ray = lambda: ray.is_initialized() or os._exit(9)
            ray.shutdown()
            try:
                next(stream), next(stream)
            except rb.ClusterError as error:
                sys.exit(str(error))
        while {ending != "exit"}:
            next(stream)
    """)
    worker = int(script.stdout.readline())
    if ending in ("interrupt", "kill"):
        time.sleep(0.1)
        script.send_signal(signal.SIGINT if ending == "interrupt" else signal.SIGKILL)
    errors = script.communicate(timeout=60)[1]
    assert script.returncode in {"exit": [0], "interrupt": [1, -2], "kill": [-9], "shutdown": [1]}[ending], errors
    assert ending != "exit" or "Traceback" not in errors
    assert errors.endswith("KeyboardInterrupt\n") == (ending == "interrupt")
    assert ("has left the Ray cluster" in errors) == (ending == "shutdown")
    until(lambda: nothing_reserved() and not psutil.pid_exists(worker))
