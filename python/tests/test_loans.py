import gc

import numpy as np
import pytest
from jobs import job

import nearwire


def address(array):
    return array.__array_interface__["data"][0]


def test_a_view_is_the_loans_own_memory_and_both_are_read_only(ep):
    loan = ep.loan((2, 3), np.int16)
    loan[:] = [[1, 2, 3], [4, 5, 6]]
    ep.send_loan(0, 9, loan)
    view, status = ep.recv_view(None, None, np.int16, status=True)
    assert (address(view), list(view), status.tag) == (address(loan), [1, 2, 3, 4, 5, 6], 9)
    for array in loan, view:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True


def test_only_a_whole_loan_is_sent_and_only_once(ep):
    loan = ep.loan(8)
    with pytest.raises(TypeError, match="that loan has returned"):
        ep.send_loan(0, 0, loan.copy())
    for part in loan[1:], loan[::-1]:
        with pytest.raises(ValueError, match="whole"):
            ep.send_loan(0, 0, part)
    ep.send_loan(0, 0, loan.reshape(2, 4))
    with pytest.raises(ValueError, match="already"):
        ep.send_loan(0, 0, loan)
    with pytest.raises(TypeError, match="plain data"):
        ep.loan(1, object)
    with pytest.raises(ValueError, match="no length"):
        ep.loan((2, -1))
    with pytest.raises(nearwire.PoolExhausted):
        ep.loan((1 << 40, 1 << 40))


@job(2, nodes=(1, 2), NEARWIRE_LOAN_POOL="1048576")
def test_slices_stay_valid_while_the_pool_turns_over_and_after_close(ep):
    kept = {}
    for step in range(200):
        if ep.rank == 0:
            array = ep.loan(10_000)
            array[:] = step
            ep.send_loan(1, 0, array)
        else:
            array = ep.recv_view(0, 0)
        if step % 100 == 10 * ep.rank:
            kept[step] = array[5:]
    ep.close()
    del array
    gc.collect()
    assert all((part == step).all() for step, part in kept.items())
