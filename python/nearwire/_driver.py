"""Wakes the tasks that await requests. While there are any, the event loop polls their endpoint,
and sleeps on the endpoint's descriptor once nothing has moved for a moment."""

import asyncio
import time
from collections.abc import Generator
from typing import Any, Protocol
from weakref import WeakValueDictionary

SPIN_SECONDS = 100e-6


class Request(Protocol):
    """What `src/event_loop.rs` gives this package of a `nearwire.Request`."""

    def __await__(self) -> Generator[Any, None, Any]: ...
    def test(self) -> bool: ...
    def wait(self) -> object: ...
    def _give_up(self) -> None: ...
    def _endpoint_key(self) -> int: ...
    def _new_poller(self) -> "Poller": ...


class Poller(Protocol):
    def fileno(self) -> int: ...
    def watch(self, request: Request, key: int) -> None: ...
    def poll(self) -> tuple[bool, list[int]]: ...
    def arm(self) -> float | None: ...
    def disarm(self) -> None: ...


class Driver:
    """Polls one endpoint for one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, poller: Poller) -> None:
        self.loop = loop
        self.poller = poller
        # By the `id` of the request. Several tasks may await the same one.
        self.waiting: dict[int, list[asyncio.Future[None]]] = {}
        self.next_turn: asyncio.Handle | None = None
        self.is_asleep = False
        self.spin_until = 0.0

    def watch(self, request: Request, future: asyncio.Future[None]) -> None:
        """Ends `future` once `request` is ready."""
        self.poller.watch(request, id(request))
        self.waiting.setdefault(id(request), []).append(future)
        self.spin_until = time.monotonic() + SPIN_SECONDS
        if self.next_turn is None:
            self.next_turn = self.loop.call_soon(self.turn)

    def forget(self, request: Request, future: asyncio.Future[None]) -> None:
        if future in (futures := self.waiting.get(id(request), [])):
            futures.remove(future)
            if not futures:
                del self.waiting[id(request)]

    def wake(self, key: int) -> None:
        for future in self.waiting.pop(key, ()):
            if not future.done():
                future.set_result(None)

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
            while self.waiting:
                for future in self.waiting.popitem()[1]:
                    if not future.done():
                        future.set_exception(error)

    def poll(self) -> None:
        moved, ready = self.poller.poll()
        for key in ready:
            self.wake(key)
        if moved or ready:
            self.spin_until = time.monotonic() + SPIN_SECONDS
        if time.monotonic() < self.spin_until or (limit := self.poller.arm()) is None:
            self.next_turn = self.loop.call_soon(self.turn)
        else:
            self.is_asleep = True
            self.loop.add_reader(self.poller.fileno(), self.turn)
            self.next_turn = self.loop.call_later(limit, self.turn)


# A driver lasts while its loop has a turn of it scheduled.
_drivers: WeakValueDictionary[tuple[int, int], Driver] = WeakValueDictionary()


def driver_of(request: Request, loop: asyncio.AbstractEventLoop) -> Driver:
    key = id(loop), request._endpoint_key()
    if (driver := _drivers.get(key)) is None:
        driver = _drivers[key] = Driver(loop, request._new_poller())
    return driver


def wake(request: Request, loop: asyncio.AbstractEventLoop) -> None:
    """Has every task that awaits `request` look at it again."""
    if driver := _drivers.get((id(loop), request._endpoint_key())):
        driver.wake(id(request))
