import pytest
from jobs import job

import nearwire


@job(3, nodes=(1, 3))
def test_a_revocation_ends_receives_until_the_group_is_shrunk(ep):
    ep.shrink()
    if ep.rank == 1:
        ep.revoke()
    with pytest.raises(nearwire.Revoked) as caught:
        ep.recv_pickled()
    assert caught.value.rank == 1
    assert ep.shrink().members == [0, 1, 2]
    ep.send_pickled((ep.rank + 1) % 3, 0, ep.rank)
    assert ep.recv_pickled() == (ep.rank - 1) % 3


@job(2, nodes=(1, 2))
def test_a_revocation_ends_every_kind_of_call_in_its_group_and_none_outside(ep):
    group, peer = ep.duplicate(), 1 - ep.rank
    inner = group.duplicate()
    pending = group.start_recv_pickled(peer)
    ep.barrier()
    if ep.rank == 1:
        group.revoke()
    for call in [
        lambda: pending.wait(10),
        lambda: group.send(peer, 0, b""),
        lambda: group.allreduce(1),
        inner.barrier,
    ]:
        with pytest.raises(nearwire.Revoked) as caught:
            call()
        assert caught.value.rank == 1
    assert ep.allreduce(1) == 2
