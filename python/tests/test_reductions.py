"""Means, locations, 16-bit floats and scalars.

Each rank takes half a second to import ml_dtypes, so tests that do not need it belong elsewhere.
"""

import ml_dtypes
import numpy as np
import pytest
from jobs import job

import nearwire


@job(3, nodes=(1, 2))
def test_short_floats_are_summed_and_all_floats_have_a_mean(ep):
    for dtype in "f2", ml_dtypes.bfloat16, "f4", "f8", "c16":
        own = np.full(5000, 3 * ep.rank, dtype)
        ep.allreduce(own, out := np.zeros_like(own))
        assert (out == 9).all()
        ep.start_scan(own, out, op="mean").wait()
        assert (out == 1.5 * ep.rank).all()
        ep.allreduce(own[::2], op="mean")
        assert (own[::2] == 3).all() and (own[1::2] == 3 * ep.rank).all()


@job(3)
def test_a_minimum_and_a_maximum_come_with_their_lowest_location(ep):
    # Each item has a value at each of three locations, which the ranks hold in a random order.
    random = np.random.default_rng(1)
    signed = random.integers(-1, 2, (3, 100))
    locations = random.permuted(np.indices((3, 100))[0], axis=0)[ep.rank]
    for dtype in "i1", "u8", "f2", ml_dtypes.bfloat16, "f8":
        everyone, own = signed + (dtype == "u8"), np.zeros(100, nearwire.located(dtype))
        own["value"], own["location"] = everyone[locations, range(100)], locations
        for op, find in ("minloc", np.argmin), ("maxloc", np.argmax):
            ep.allreduce(own, out := np.zeros_like(own), op=op)
            assert np.array_equal(out["location"], find(everyone, axis=0))
            assert np.array_equal(out["value"], everyone[out["location"], range(100)])
    for data, op in (own, "min"), (np.zeros(2), "minloc"):
        with pytest.raises(TypeError, match="cannot reduce"):
            ep.allreduce(data, op=op)
    with pytest.raises(TypeError, match="no integer or floating"):
        nearwire.located(complex)


@job(3, nodes=(1, 2))
def test_a_scalar_gives_a_result_of_its_own_sort(ep):
    me = ep.rank
    cases = [
        ("allreduce", [me + 1], "sum", 6),
        ("allreduce", [me], "mean", 1.0),
        ("allreduce", [me * 1j], "sum", 3j),
        ("allreduce", [me == 1], "or", True),
        ("allreduce", [np.float32(me)], "max", np.float32(2)),
        ("allreduce", [ml_dtypes.bfloat16(me)], "sum", ml_dtypes.bfloat16(3)),
        ("allreduce", [(abs(me - 1.25), 10 * me)], "minloc", (0.25, 10)),
        ("reduce", [1, me + 0.5], "sum", 4.5 if me == 1 else None),
        ("scan", [me + 1], "product", [1, 2, 6][me]),
        ("exclusive_scan", [me + 1], "sum", [None, 1, 3][me]),
        ("broadcast", [2, me / 2], None, 1.0),
        ("gather", [0, me], None, None if me else np.arange(3)),
        ("allgather", [me], None, np.arange(3)),
    ]
    for name, arguments, op, expected in cases:
        options = {"op": op} if op else {}
        request = getattr(ep, "start_" + name)(*arguments, **options)
        for result in getattr(ep, name)(*arguments, **options), request.wait(), request.wait():
            assert type(result) is type(expected) and np.array_equal(result, expected), name
    assert ep.allreduce(1.0, out := np.zeros(1)) is None and out[0] == 3
    with pytest.raises(nearwire.Invalid, match="item type"):
        ep.allreduce(1.5 if me else 0)
    with pytest.raises(OverflowError):
        ep.allreduce(1 << 63)
