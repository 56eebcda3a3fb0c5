"""Reductions by a callable."""

import math
import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jobs import job

import nearwire


@job(5, nodes=(1, 2))
def test_a_callable_combines_in_rank_order_in_every_reduction(ep):
    def join(left, right):
        return left * 10 ** (np.log10(right).astype(int) + 1) + right

    for length in 1, 20_000:
        own, out = np.full(5 * length, ep.rank + 1), np.zeros(5 * length, int)
        ep.exclusive_scan(own, out, op=join)
        assert (out == [0, 1, 12, 123, 1234][ep.rank]).all()
        ep.scan(own, out, op=join)
        assert (out == [1, 12, 123, 1234, 12345][ep.rank]).all()
        ep.reduce(2, own, out, op=join)
        assert ep.rank != 2 or (out == 12345).all()
        ep.reduce_scatter(own, out[:length], op=join)
        ep.allreduce(own, op=join)
        assert (own == 12345).all() and (out[:length] == 12345).all()
    assert ep.allreduce(12 * (ep.rank + 2), op=math.gcd) == 12
    assert ep.allreduce(ep.rank, op=["sum", operator.add][ep.rank % 2]) == 10
    ep.allreduce(days := np.array([ep.rank], "M8[D]"), op=np.maximum)
    assert days[0] == np.datetime64("1970-01-05")


@job(2)
def test_a_callable_that_fails_fails_the_call_and_leaves_the_ranks_in_step(ep):
    for error, op in [
        (ZeroDivisionError, lambda left, right: 1 / 0),
        (nearwire.Invalid, lambda left, right: left.sum()),
        (TypeError, lambda left, right: left / 2),
    ]:
        with pytest.raises(error):
            ep.allreduce(np.ones(1000, int), op=op)
        assert ep.allreduce(1) == 2
    with pytest.raises([TypeError, nearwire.Invalid][ep.rank], match=["callable", None][ep.rank]):
        ep.start_allreduce(1, op=[max, "max"][ep.rank]).wait()
    assert ep.allreduce(1) == 2


@job(3)
def test_a_callable_that_fails_fails_the_ranks_that_need_its_result(ep):
    def add(left, right):
        assert ep.rank != 1
        return left + right

    if ep.rank == 0:
        ep.scan(1, op=add)
    else:
        with pytest.raises([AssertionError, nearwire.Invalid][ep.rank - 1]):
            ep.scan(1, op=add)
    assert ep.allreduce(1) == 3


@job(2, nodes=(1, 2))
def test_a_callable_may_use_the_endpoint_while_other_threads_do(ep):
    def add(left, right):
        ep.progress()
        return left + right

    def work(group):
        for length in [1, 3000, 100_000] * 5:
            group.allreduce(data := np.ones(length), op=add)
            assert (data == 2).all()

    work(ep)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [ep.duplicate() for _ in range(3)]))


@job(2)
def test_a_result_that_does_not_fit_the_dtype_is_an_error(ep):
    def widening(left, right):
        return left.astype(int) + right

    for data, op in (np.full(3, 100, "i1"), widening), (np.str_("ab"), operator.add):
        with pytest.raises(nearwire.Invalid, match="does not fit"):
            ep.allreduce(data, op=op)
    ep.allreduce(small := np.full(3, 60, "i1"), op=widening)
    assert small.tolist() == [120] * 3
