"""Leaves the job when the program ends: as a failed rank after an uncaught exception, and otherwise
by closing. The first `Endpoint` imports this."""

import atexit
import sys
from types import TracebackType

from ._native import leave_all

_report = sys.excepthook


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def _fail(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Exit comes too late: Python first waits for threads, which may be waiting for other ranks."""
    try:
        _report(kind, error, trace)
    finally:
        if not _is_interactive():
            leave_all(cleanly=False)


def _leave() -> None:
    # The program may have replaced the hook.
    leave_all(cleanly=_is_interactive() or not hasattr(sys, "last_value"))


sys.excepthook = _fail
atexit.register(_leave)
