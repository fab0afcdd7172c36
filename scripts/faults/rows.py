"""Tables and replays of rows that can be checked, with priorities that follow from the rows."""

from __future__ import annotations

from typing import Any

import numpy as np

import rlbuffers as rb
from faults.ledger import NUMBER, OBSERVATION, WIDTH, check_observations, observation
from faults.rounds import Round, expect

CAPACITY, LONGEST = 96, 6
STRIDE = 8  # between the serial numbers of two writes
RAISED = 3  # an update multiplies a priority by this
_DRAWS = 30_000  # enough that the rarest row is missed once in 10**11 times


def new_table(round: Round, **options: Any) -> Any:
    """With no maximum, a shared table's heap wraps every few hundred rows, and a private one's may change its size."""
    has_maximum, must_pack = round.pick(False, True), bool(options)
    schema = OBSERVATION if has_maximum else {**OBSERVATION, "words": rb.Ragged(None, "int64")}
    options |= {"selector": rb.Prioritized(alpha=1.0, eps=1e-12), "seed": 0, "timeout": 20}
    if round.pick(False, True) or (must_pack and not has_maximum):
        options["packed_bytes"] = (CAPACITY + 3 * LONGEST) * WIDTH * 8
    if round.pick(False, True):
        table = rb.Replay({"observation": schema, "action": NUMBER}, CAPACITY, **options)
    else:
        table = rb.Table(schema, CAPACITY, **options)
    round.setting = f"{type(table).__name__} of {schema}, {options}"
    return table


def priority(serial: Any) -> Any:
    return 1.0 + serial % 4


def write(table: Any, first: int, count: int, source: int | None = None) -> np.ndarray:
    """Rows from the serial number `first` on. In a replay they are an episode, or with a `source` part of one."""
    serials = np.arange(first, first + count)
    seen = [observation(serial) for serial in range(first, first + count + 1)]
    if isinstance(table, rb.Table):
        return table.extend(seen[:-1], priority(serials))
    if source is None:
        return table.add_episode(seen, serials, serials % 100, priorities=priority(serials))
    flags = np.zeros(count, bool)
    rows = {"observation": seen[:-1], "next_observation": seen[1:], "action": serials, "reward": serials % 100}
    return table.extend({**rows, "terminated": flags, "truncated": flags}, priority(serials), source=source)


def serials_of(data: Any) -> np.ndarray:
    """The rows' serial numbers, provided that each row is whole."""
    if "observation" not in data:
        return check_observations(data)
    serials = check_observations(data.observation)
    expect(check_observations(data.next_observation) == serials + 1, "a step's successor is not its own")
    expect((data.action == serials) & (data.reward == serials % 100), "a step is torn")
    return serials


def contents(round: Round, table: Any) -> dict[int, int]:
    """Each row's serial number by its key, provided that the rows are whole and drawn as their priorities say."""
    keys = table.keys()
    serials = serials_of(table.get(keys))
    expect(len(table) == table.stats()["rows"] == len(keys), "the table miscounts its rows")
    expect(len(set(serials.tolist())) == len(serials), "a row is there twice")
    round.tally.rows += len(keys)
    if len(keys):
        drawn = table.sample(_DRAWS)
        found, places = np.unique(drawn.keys, return_index=True)
        expect(np.array_equal(found, keys), "the rows that are drawn are not the table's")
        chances = drawn.probabilities[places]
        expect(abs(chances.sum() - 1) < 1e-9, f"the probabilities sum to {chances.sum()}")
        factors = chances / priority(serials) / (chances / priority(serials)).min()
        expect(np.isclose(factors, 1) | np.isclose(factors, RAISED), "a row has a priority that it was never given")
    return dict(zip(keys.tolist(), serials.tolist(), strict=True))
