"""Tagged messages between the processes of a parallel job.

Start a program with `nearwire run -n 4 -- python app.py`, `mpirun` or `srun`, and have each rank
make one `Endpoint`.
"""

from typing import Final

from ._errors import (
    Cancelled,
    Closed,
    Deadlock,
    Error,
    Forked,
    Invalid,
    ItemSize,
    PeerClosed,
    PeerFailed,
    PoolExhausted,
    Revoked,
    StartupFailed,
    Truncated,
    Undecodable,
    Undelivered,
    Withdrawn,
)
from ._native import (
    Claim,
    Endpoint,
    Group,
    Request,
    Status,
    Tags,
    __version__,
    located,
    wait_all,
    wait_any,
)

ANY_SOURCE: Final = None
ANY_TAG: Final = None

__all__ = [
    "ANY_SOURCE",
    "ANY_TAG",
    "Cancelled",
    "Claim",
    "Closed",
    "Deadlock",
    "Endpoint",
    "Error",
    "Forked",
    "Group",
    "Invalid",
    "ItemSize",
    "PeerClosed",
    "PeerFailed",
    "PoolExhausted",
    "Request",
    "Revoked",
    "StartupFailed",
    "Status",
    "Tags",
    "Truncated",
    "Undecodable",
    "Undelivered",
    "Withdrawn",
    "__version__",
    "located",
    "wait_all",
    "wait_any",
]
