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
