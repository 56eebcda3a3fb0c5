"""The exceptions. Each has its message and then its details in `args`, so it can be pickled."""

from typing import Protocol


class _Status(Protocol):
    """A `nearwire.Status`. The native module, which defines that, imports this one."""

    @property
    def source(self) -> int: ...
    @property
    def tag(self) -> int: ...
    @property
    def nbytes(self) -> int: ...


class Error(Exception):
    """What every error of nearwire is. By itself: the system has refused a resource."""

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class _PeerGone(Error):
    def __init__(self, message: str, rank: int, host: str) -> None:
        super().__init__(message, rank, host)
        self.rank = rank
        self.host = host


class _BadMessage(Error):
    def __init__(self, message: str, status: _Status) -> None:
        super().__init__(message, status)
        self.status = status


class PeerFailed(_PeerGone):
    """The job's `rank`, on `host`, has died or cannot be reached. Other peers are not affected."""


class PeerClosed(_PeerGone):
    """The call needs the job's `rank`, on `host`, which has closed its endpoint."""


class _PeerLeftCall(Error):
    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message, rank)
        self.rank = rank


class Withdrawn(_PeerLeftCall):
    """The job's `rank` has taken back its side of a transfer, because its call was interrupted."""


class Revoked(_PeerLeftCall):
    """The job's `rank` has revoked the group, and knew of no member that had failed or closed."""


class Truncated(_BadMessage):
    """The message that `status` describes was longer than the buffer, which holds its start."""


class ItemSize(_BadMessage):
    """The message that `status` describes is no whole number of items. It stays queued."""


class Undecodable(_BadMessage):
    """The message that `status` describes cannot be unpickled. `__cause__` says why."""


class Undelivered(Error):
    """`count` sends that nobody was waiting for have failed."""

    def __init__(self, message: str, count: int) -> None:
        super().__init__(message, count)
        self.count = count


class StartupFailed(Error):
    """A setting is wrong, or the ranks could not connect."""


class Invalid(Error, ValueError):
    """An argument is out of range, or the members of a collective disagree."""


class Cancelled(Error):
    """The request was cancelled, or is a receive whose `await` was. No message has moved."""


class PoolExhausted(Error):
    """The loan pool has no room until this rank drops a loan or a view."""


class Deadlock(Error):
    """Nobody is left who could end the wait."""


class Closed(Error):
    """This rank's own endpoint is closed."""


class Forked(Error):
    """A forked child cannot use the job, which is its parent's."""
