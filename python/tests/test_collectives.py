import numpy as np
import pytest
from jobs import job

import nearwire

FLOAT = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
BITS = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
OPERATIONS = {
    "i1 i2 i4 i8 u1 u2 u4 u8": FLOAT | BITS,
    "f4 f8 f2": FLOAT,
    "c8 c16": {"sum": np.add, "product": np.multiply},
    "?": BITS | {"min": np.minimum, "max": np.maximum},
}


@job(3)
def test_every_reduction_agrees_with_numpy(ep):
    rng = np.random.default_rng(1)
    for dtypes, operations in OPERATIONS.items():
        for dtype in dtypes.split():
            everyone = rng.integers(-9, 9, (3, 100)).astype(dtype)
            if "c" in dtype:
                everyone += 1j * rng.integers(-9, 9, (3, 100))
            for name, ufunc in operations.items():
                for wrap in np.asarray, memoryview:
                    data = everyone[ep.rank].copy()
                    ep.allreduce(wrap(data), op=name)
                    assert np.array_equal(data, ufunc.reduce(everyone, dtype=dtype)), (dtype, name)


@job(3, nodes=(1, 2))
def test_every_collective_in_both_forms_and_on_strided_views(ep):
    me, counts = ep.rank, np.array([1, 0, 2])
    rows = np.arange(9).reshape(3, 3) ** 2
    mine, uneven = rows[me], [0, 36, 49]
    at_root = lambda value: value if me == 1 else []  # noqa: E731
    cases = [
        ("allreduce", [mine, ...], rows.sum(0)),
        ("reduce", [1, mine, ...], at_root(rows.sum(0))),
        ("reduce_scatter", [mine, ...], [rows[:, me].sum()]),
        ("scan", [mine, ...], rows[: me + 1].sum(0)),
        ("exclusive_scan", [mine, ...], rows[:me].sum(0)),
        ("gather", [1, mine, ...], at_root(rows.ravel())),
        ("scatter", [1, rows.T if me == 1 else None, ...], rows[:, me]),
        ("allgather", [rows[:, me], ...], rows.T.ravel()),
        ("alltoall", [mine, ...], rows[:, me]),
        ("gatherv", [1, mine[: counts[me]], ..., counts], at_root(uneven)),
        ("scatterv", [1, mine, counts, ...], [[9], [], [16, 25]][me]),
        ("allgatherv", [mine[: counts[me]], ..., counts], uneven),
        (
            "alltoallv",
            [mine, counts, ..., [counts[me]] * 3],
            rows[:, [[0], [], [1, 2]][me]].ravel(),
        ),
    ]
    for name, arguments, expected in cases:
        for prefix, step in ("", 1), ("", -2), ("start_", 1), ("start_", -2):
            out = np.zeros(len(expected) * abs(step), int)[::step]
            request = getattr(ep, prefix + name)(*(out if it is ... else it for it in arguments))
            assert (request.wait() if prefix else request) is None
            assert list(out) == list(expected), name
    text = b"root" if me == 2 else bytearray(4)
    ep.broadcast(2, text)
    nearwire.wait_all([ep.start_barrier(), ep.start_broadcast(0, column := rows[:, me])])
    assert text == b"root" and list(column) == [0, 9, 36]


@job(2)
def test_overlapping_operands_long_vectors_and_dropped_requests(ep):
    data = np.arange(1e6 + 1)
    ep.allreduce(data[:-1], data[1:])
    assert np.array_equal(data[1:], 2 * np.arange(1e6))
    ep.start_allreduce(np.ones(1 << 20))
    ep.allreduce(data, data, op="max")
    ep.barrier()
    assert data[-1] == 2 * (1e6 - 1)
    with pytest.raises(nearwire.Invalid):
        ep.allreduce(np.zeros(1 + ep.rank))


@job(4, nodes=(2,))
def test_groups_number_their_members_and_keep_their_messages(ep):
    half, twin = ep.split(ep.rank % 2, 1 - ep.rank), ep.duplicate()
    assert half.members == [ep.rank % 2 + 2, ep.rank % 2]
    assert ep.node().members == [[0, 1], [2, 3]][ep.rank // 2]
    half.send_pickled(1 - half.rank, 0, ep.rank)
    assert half.probe().source == 1 - half.rank
    assert ep.try_probe() is None and twin.try_probe() is None
    assert half.recv_pickled() == ep.rank ^ 2
    ep.barrier()


def test_what_cannot_be_reduced_is_refused(ep):
    for data, op in (np.zeros(1, ">f8"), "sum"), (np.zeros(1, int), "mean"), (np.zeros(1), "xor"):
        for wrap in np.asarray, memoryview:
            with pytest.raises(TypeError, match="cannot reduce"):
                ep.allreduce(wrap(data), op=op)
    with pytest.raises(ValueError, match="no operation"):
        ep.allreduce(np.zeros(1), op="median")
    with pytest.raises(TypeError, match="different dtypes"):
        ep.allreduce(np.zeros(1), np.zeros(1, int))
    with pytest.raises(BufferError, match="read-only"):
        ep.allreduce(b"bytes")


@job(2)
def test_arrays_that_are_misaligned_empty_or_have_no_axes_are_reduced(ep):
    misaligned = np.frombuffer(bytearray(800_001), offset=1)
    for data in misaligned, misaligned[:3], np.zeros(0), np.zeros(()):
        data[...] = ep.rank + 1
        ep.allreduce(data)
        assert (data == 3).all()


def test_a_copy_that_does_not_fit_in_memory_is_an_error(ep):
    with pytest.raises(MemoryError):
        ep.gather(0, np.broadcast_to(0.0, 1 << 57), np.zeros(1))
