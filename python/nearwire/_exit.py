"""Leaves the job when the program ends: as a failed rank after an uncaught exception, and otherwise
by closing, once every exit handler has run."""

import atexit
import inspect
import sys
import traceback
from collections.abc import Callable
from types import TracebackType

# The frames of these functions forget their callers whenever they are not running.
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def _has_ended_the_program(trace: TracebackType | None) -> bool:
    """Whether an exception has left the outermost frame. Consoles, debuggers and test runners
    report those that they catch just as Python reports one that nobody has caught."""
    if trace is None or sys.flags.inspect:
        return False
    frame, code = trace.tb_frame, trace.tb_frame.f_code
    is_outermost = frame.f_back is None and not code.co_flags & _RESUMABLE
    is_running = any(frame is other for other, _ in traceback.walk_stack(sys._getframe()))
    is_at_prompt = hasattr(sys, "ps1") and code.co_filename.startswith("<stdin")
    return is_outermost and not is_running and not is_at_prompt


class _AfterExitHandlers:
    """Calls a function after the last exit handler, even one that was registered earlier, and so
    runs later. `atexit` releases its handlers once all have run, while Python still works."""

    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        self.function()


def leave_at_exit(leave_all: Callable[[bool], None]) -> None:
    """The first `Endpoint` calls this. `leave_all` is told whether to leave cleanly."""
    report = sys.excepthook

    def fail(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        """Exit comes too late: Python first waits for threads, which may wait for other ranks."""
        is_fatal = _has_ended_the_program(getattr(error, "__traceback__", trace))
        try:
            report(kind, error, trace)
        finally:
            if is_fatal:
                leave_all(False)

    def leave() -> None:
        # If the program has replaced the hook, this is the only trace of an uncaught exception.
        unseen = None if sys.excepthook is fail else getattr(sys, "last_traceback", None)
        leave_all(not _has_ended_the_program(unseen))

    sys.excepthook = fail
    atexit.register(_AfterExitHandlers(leave))
