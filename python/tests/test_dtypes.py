"""Dtypes and operations must agree, between a call's buffers and between ranks."""

import ctypes

import ml_dtypes
import numpy as np
import pytest
from jobs import job

import nearwire

# The two of each pair have items of one size.
DIFFERENT = [
    ("i8", "f8"),
    ("M8[D]", "M8[s]"),
    ("M8[s]", "m8[s]"),
    ("M8[s]", "M8[10s]"),
    (">i8", ">f8"),
    (">f8", "<f8"),
    ("c8", "f8"),
    ("f2", ml_dtypes.bfloat16),
    (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
    ("i4,f4", "f4,i4"),
    (nearwire.located("i4"), nearwire.located("f4")),
]


@job(2, nodes=(1, 2))
def test_ranks_that_disagree_on_the_dtype_or_the_operation_are_told_so(ep):
    for pair in DIFFERENT:
        data, out = np.zeros(2, pair[ep.rank]), np.zeros(4, pair[ep.rank])
        with pytest.raises(nearwire.Invalid, match="item type"):
            ep.allgather(data, out)
        with pytest.raises(nearwire.Invalid, match="item type"):
            ep.start_alltoall(data, out[:2]).wait()
    with pytest.raises(nearwire.Invalid, match="item type"):
        ep.allreduce(np.array([1.5 if ep.rank else 2]))
    with pytest.raises(nearwire.Invalid, match="operation"):
        ep.allreduce(np.ones(1), op=["sum", "max"][ep.rank])
    assert ep.allgather_pickled(ep.rank) == [0, 1]


@pytest.mark.parametrize("pair", DIFFERENT, ids=str)
def test_an_input_is_not_copied_into_an_output_of_another_dtype(ep, pair):
    for one, other in pair, pair[::-1]:
        ep.allgather(np.zeros(1, one), np.zeros(1, one))
        with pytest.raises(TypeError, match="different dtypes"):
            ep.allgather(np.zeros(1, one), np.zeros(1, other))


def test_buffers_that_are_no_arrays_have_dtypes_too(ep):
    swapped = (ctypes.c_int64.__ctype_be__ * 1)(7)
    ep.allgather(swapped, out := np.zeros(1, ">i8"))
    assert out[0] == 7
    for data in swapped, memoryview(out), out.view(np.recarray):
        with pytest.raises(TypeError, match="different dtypes"):
            ep.allgather(data, np.zeros(1, ">f8"))


@job(2)
def test_bytes_empty_arrays_and_other_views_of_the_same_numbers_agree(ep):
    numbers = np.array([1.0, 2.0])
    for dtype in "u1", "S1", "V16", "c16", "f8,f8", [("point", "f8", 2)]:
        data = np.zeros(2).view(dtype) if ep.rank else numbers
        ep.broadcast(0, data)
        assert data.tobytes() == numbers.tobytes()
    records = np.zeros(1, [(f"named by {ep.rank}", "i4"), ("x", "f8")])
    ep.allgather(records, np.zeros(2, "i4,f8"))
    out = np.zeros(1, int) if ep.rank == 0 else None
    ep.gatherv(0, np.array([] if ep.rank else [7]), out, [1, 0])
    assert ep.rank or out[0] == 7
