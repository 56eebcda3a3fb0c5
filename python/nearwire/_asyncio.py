"""Awaiting requests. While any is awaited, the event loop polls its endpoint, and sleeps on the
endpoint's descriptor once nothing has moved for a moment."""

import asyncio
import time
from collections.abc import Generator
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ._errors import Error
from ._native import Poller, Request

T = TypeVar("T")

SPIN_SECONDS = 100e-6


class _Driver:
    def __init__(self, loop: asyncio.AbstractEventLoop, poller: Poller) -> None:
        self.loop = loop
        self.poller = poller
        self.waiting: dict[int, asyncio.Future[None]] = {}
        self.next_turn: asyncio.Handle | None = None
        self.is_asleep = False
        self.spin_until = 0.0

    def until_ready(self, request: Request[Any]) -> Generator[Any, None, None]:
        future = self.loop.create_future()
        self.poller.watch(request, id(future))
        self.waiting[id(future)] = future
        self.spin_until = time.monotonic() + SPIN_SECONDS
        if self.next_turn is None:
            self.next_turn = self.loop.call_soon(self.turn)
        try:
            yield from future
        finally:
            del self.waiting[id(future)]

    def turn(self) -> None:
        if self.next_turn is not None:
            self.next_turn.cancel()
        self.next_turn = None
        try:
            if self.is_asleep:
                self.is_asleep = False
                self.loop.remove_reader(self.poller.fileno())
                self.poller.disarm()
            if self.waiting:
                self.poll()
        except Exception as error:
            for future in self.waiting.values():
                if not future.done():
                    future.set_exception(error)

    def poll(self) -> None:
        moved, ready = self.poller.poll()
        for key in ready:
            if (future := self.waiting.get(key)) and not future.done():
                future.set_result(None)
        if moved or ready:
            self.spin_until = time.monotonic() + SPIN_SECONDS
        if time.monotonic() < self.spin_until or (limit := self.poller.arm()) is None:
            self.next_turn = self.loop.call_soon(self.turn)
        else:
            self.is_asleep = True
            self.loop.add_reader(self.poller.fileno(), self.turn)
            self.next_turn = self.loop.call_later(limit, self.turn)


# A driver lasts while its loop has a turn of it scheduled.
_drivers: WeakValueDictionary[tuple[int, int], _Driver] = WeakValueDictionary()


def wait(request: Request[T], is_receive: bool) -> Generator[Any, None, T]:
    try:
        return (yield from _result(request))
    except asyncio.CancelledError:
        if not (is_receive and _has_matched(request)):
            raise
    # The message would be lost, so the task gets it first, and is cancelled at its next `await`.
    try:
        return (yield from _result(request))
    finally:
        asyncio.get_running_loop().call_soon(_cancel_again, asyncio.current_task())


def _result(request: Request[T]) -> Generator[Any, None, T]:
    while not request.test():
        loop = asyncio.get_running_loop()
        key = id(loop), Poller.endpoint_of(request)
        if (driver := _drivers.get(key)) is None:
            driver = _drivers[key] = _Driver(loop, Poller(request))
        yield from driver.until_ready(request)
    return request.wait()


def _has_matched(receive: Request[Any]) -> bool:
    """If not, it is cancelled. Its traceback may keep it alive, where it would take a message."""
    try:
        if not receive.cancel():
            receive.test()
            return True
    except Error:
        pass
    return False


def _cancel_again(task: asyncio.Task[Any] | None) -> None:
    """A timeout whose block has ended meanwhile has taken its cancellation back."""
    if task is not None and task.cancelling() and task.cancel():
        task.uncancel()
