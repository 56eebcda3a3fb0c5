"""Awaiting requests. While any is awaited, the event loop polls its endpoint, and sleeps on the
endpoint's descriptor once nothing has moved for a moment."""

import asyncio
import itertools
import time
from collections.abc import Generator
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ._native import Poller, Request

T = TypeVar("T")

SPIN_SECONDS = 100e-6
# Requests that are ready at once must not keep the other tasks, and timeouts, from running.
AWAITS_PER_YIELD = 64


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
_awaits = itertools.count(1)


def wait(request: Request[T]) -> Generator[Any, None, T]:
    try:
        if next(_awaits) % AWAITS_PER_YIELD == 0:
            yield
        while not request.test():
            yield from _until_ready(request)
    except asyncio.CancelledError:
        # The traceback may keep a receive alive, where it would take a message.
        while not Poller.put_back(request):
            yield from _until_ready(request)
        raise
    return request.wait()


def _until_ready(request: Request[Any]) -> Generator[Any, None, None]:
    loop = asyncio.get_running_loop()
    key = id(loop), Poller.endpoint_of(request)
    if (driver := _drivers.get(key)) is None:
        driver = _drivers[key] = _Driver(loop, Poller(request))
    return driver.until_ready(request)
