"""Awaiting requests, and giving a receive up when its task is cancelled.

A receive is collected only by a task that is running and has not been cancelled. It is given up
within `Task.cancel`, and not when that task next runs, since by then a later receive may have taken
the message after its own. A traceback may keep these frames, so each lets go of the request.
"""

import asyncio
import gc
import itertools
from collections.abc import Generator
from typing import Any

from ._driver import Request, driver_of, wake

# Requests that are ready at once must not keep the other tasks, and timeouts, from running.
AWAITS_PER_YIELD = 64

_awaits = itertools.count(1)


class _GivesUp(asyncio.Future[Any]):
    """A future whose cancellation gives up `request` at once."""

    request: Request | None = None

    def cancel(self, msg: object = None) -> bool:
        is_cancelled = super().cancel(msg)
        # A task passes its cancellation on to the future that it awaits, even if that is done.
        if self.request is not None:
            self.request._give_up()
            wake(self.request, self.get_loop())
        return is_cancelled


def wait(request: Request) -> Generator[Any, None, object]:
    """`Request.__await__`."""
    try:
        if next(_awaits) % AWAITS_PER_YIELD == 0:
            yield from _let_others_run(request)
        # A request that was ready is pending again if an earlier receive has been given up since.
        while not request.test():
            yield from _until_ready(request)
        return request.wait()
    finally:
        del request


def _let_others_run(request: Request) -> Generator[Any, None, None]:
    """As a bare `yield`, but that would hear of a cancellation only when the task resumed."""
    pause = _GivesUp()
    pause.set_result(None)
    pause.request, pause._asyncio_future_blocking = request, True
    try:
        yield pause
    finally:
        del request, pause.request


def _until_ready(request: Request) -> Generator[Any, None, None]:
    ready = _GivesUp()
    driver = driver_of(request, ready.get_loop())
    ready.request = request
    try:
        driver.watch(request, ready)
        yield from ready
    finally:
        driver.forget(request, ready)
        del request, ready.request


class _RequestTask(_GivesUp, asyncio.Task[Any]):
    """Awaits a request for `ensure_future`, and so for `wait_for` and `gather`. An ordinary task
    that is cancelled before its first step never reaches its `await`, so a receive stays posted."""

    def __init__(self, request: Request, **options: Any) -> None:
        self.request = request
        super().__init__(self.run(), **options)

    async def run(self) -> object:
        assert self.request is not None
        try:
            return await self.request
        finally:
            self.request = None


class _NextTask:
    """A loop's task factory for one task only, which is expected to await a certain request."""

    def __init__(self, loop: asyncio.AbstractEventLoop, request: Request) -> None:
        previous = loop.get_task_factory()
        self.previous: Any = previous.previous if isinstance(previous, _NextTask) else previous
        # Not the request itself, which the program may drop if no task is made after all.
        self.key = id(request)

    def __call__(self, loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> Any:
        loop.set_task_factory(self.previous)
        is_wrapper = getattr(coro, "__name__", None) == "_wrap_awaitable"
        for request in gc.get_referents(coro) if is_wrapper else ():
            if id(request) == self.key:
                coro.close()
                return _RequestTask(request, loop=loop, **options)
        return loop.create_task(coro, **options)


def expect_task(request: Request) -> None:
    """`ensure_future` is about to make a task that awaits `request`: has that be a `_RequestTask`.
    asyncio has no other way for an awaitable to learn that such a task has been cancelled."""
    if loop := asyncio._get_running_loop():
        loop.set_task_factory(_NextTask(loop, request))
