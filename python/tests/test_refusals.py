"""A collective that one rank refuses counts as made, and fails on the ranks that depend on it."""

import contextlib
import inspect

import numpy as np
import pytest
from jobs import job

import nearwire


def check_in_step(ep, step):
    total = np.array([step])
    ep.allreduce(total)
    assert total[0] == step * ep.size


@job(2, nodes=(1, 2))
def test_a_call_that_one_rank_refuses_fails_on_the_other_and_both_go_on(ep):
    data, out = np.ones(2), np.ones(2)
    allreduce, broadcast = lambda: ep.allreduce(data), lambda: ep.broadcast(1, data)
    cases = [
        (allreduce, BufferError, lambda: ep.allreduce(b"read-only")),
        (allreduce, nearwire.Invalid, lambda: ep.start_allreduce(data, op="median")),
        (allreduce, TypeError, lambda: ep.allreduce(data, op=3)),
        (allreduce, TypeError, lambda: ep.allreduce()),
        (broadcast, TypeError, lambda: ep.broadcast(data, root=1)),
        (broadcast, nearwire.Invalid, lambda: ep.broadcast(-1, data)),
        (broadcast, nearwire.Invalid, lambda: ep.broadcast(2, data)),
        (
            lambda: ep.allgatherv(data[:1], out, [1, 1]),
            OverflowError,
            lambda: ep.allgatherv(data[:1], out, [1, -1]),
        ),
        (ep.barrier, TypeError, lambda: ep.barrier(1)),
        (ep.duplicate, TypeError, lambda: ep.duplicate(deep=True)),
        (lambda: ep.split(0), TypeError, lambda: ep.split("red")),
    ]
    for step, (right, error, wrong) in enumerate(cases):
        with pytest.raises([nearwire.Invalid, error][ep.rank]):
            [right, wrong][ep.rank]()
        check_in_step(ep, step)


@job(3)
def test_an_object_that_cannot_be_pickled_fails_only_the_ranks_that_need_it(ep):
    own = ep if ep.rank == 1 else np.ones(1 << 16)
    cases = [
        (lambda: ep.broadcast_pickled(1, own), {0, 2}),
        (lambda: ep.scatter_pickled(1, [0, 1, own]), {0, 2}),
        (lambda: ep.allgather_pickled(own), {0, 2}),
        (lambda: ep.gather_pickled(0, ep if ep.rank == 1 else 7), {0}),
    ]
    for step, (call, dependants) in enumerate(cases):
        error = TypeError if ep.rank == 1 else nearwire.Invalid
        with pytest.raises(error) if ep.rank in {1, *dependants} else contextlib.nullcontext():
            call()
        check_in_step(ep, step)
        assert ep.allgather_pickled(step) == [step] * 3


@job(2)
def test_a_call_on_objects_counts_as_one_however_far_it_gets(ep):
    with pytest.raises(nearwire.Invalid):
        ep.barrier() if ep.rank else ep.allgather_pickled(0)
    check_in_step(ep, 1)
    # The root only sends, and so takes both of its steps.
    with pytest.raises(nearwire.Invalid) if ep.rank else contextlib.nullcontext():
        ep.broadcast(0, bytearray(8)) if ep.rank else ep.broadcast_pickled(0, "text")
    check_in_step(ep, 2)


@job(2)
def test_every_collective_counts_and_no_other_method_does(ep):
    local = ("send", "recv", "probe", "claim", "shrink", "revoke")
    for step, (name, _) in enumerate(inspect.getmembers(nearwire.Group, inspect.isroutine)):
        if name.startswith("_"):
            continue
        # Only one rank calls the method, and the other refuses a call that is known to count.
        if ep.rank == 0:
            with pytest.raises(TypeError):
                getattr(ep, name)(no_such_argument=1)
        elif not any(word in name for word in local):
            with pytest.raises(nearwire.Invalid):
                ep.broadcast(2, bytearray())
        check_in_step(ep, step)
