"""A random program for rank 0, which checks each outcome against the reference matcher.

Rank 1 sends what rank 0 tells it to. A program never waits for a message to arrive before it goes
on, so any of them may be half way when its receive is given up. Messages from two ranks have no
order, so only a program with one source receives from any source.
"""

import _thread
import asyncio
import contextlib
import itertools
import pickle
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jobs import once_waiting
from reference import Matcher, Message, Receive

import nearwire

SIZES = 0, 0, 100, 100, 5000, 70_000, 400_000
ROOM = max(SIZES) + 100
TAGS = 4
EVERY_BIT = (1 << 64) - 1


class Interrupted(Exception):
    pass


def start_send(ep, group, dest, message):
    """Starts to send a message in the way that its number chooses. Any receive can take it."""
    if message.serial % 4 == 0:
        return group.start_send_pickled(dest, message.tag, message.payload())
    data = np.frombuffer(pickle.dumps(message.payload()), "u1")
    if message.serial % 4 == 1 and message.size < 10_000:
        (loan := ep.loan(len(data), "u1"))[:] = data
        return group.send_loan(dest, message.tag, loan)
    start = group.start_ssend if message.serial % 8 == 2 else group.start_send
    return start(dest, message.tag, data.repeat(2)[::2] if message.serial % 8 == 3 else data)


class Call(Receive):
    """A receive of the program. It is of an object, unless it has a `buffer`."""

    claim = buffer = request = task = None

    def arguments(self):
        tags = {0: None, EVERY_BIT: self.tag}.get(self.mask, nearwire.Tags(self.tag, self.mask))
        return self.claim or self.source, tags

    def run(self, group):
        if self.buffer is None:
            return group.recv_pickled(*self.arguments())
        return group.recv(*self.arguments(), self.buffer)

    def start(self, group):
        if self.buffer is None:
            return group.start_recv_pickled(*self.arguments())
        return group.start_recv(*self.arguments(), self.buffer)


class Program:
    def __init__(self, seed, ep, group):
        self.ep, self.group, self.random = ep, group, random.Random(seed)
        self.sources = self.random.choice([[0], [1], [1], [0, 1]])
        self.model, self.serials = Matcher(), itertools.count(seed * 1000)
        self.log = []
        # Claims that no receive has, and what rank 1 must get.
        self.claims, self.sent = [], []

    async def run(self):
        for _ in range(self.random.randrange(10, 80)):
            (step,) = self.random.choices(list(STEPS), list(STEPS.values()))
            self.log.append(step.__name__)
            if waiting := step(self):
                await waiting
            self.see_finished_tasks()

    # Choices

    def new_message(self, source):
        tag, size = self.random.randrange(TAGS), self.random.choice(SIZES)
        return Message(next(self.serials), source, tag, size)

    def new_call(self, may_be_claimed=True):
        source = self.random.choice(
            self.sources if len(self.sources) > 1 else [*self.sources, None]
        )
        mask = self.random.choice([0, 1, EVERY_BIT])
        call = Call(source, self.random.randrange(TAGS), mask)
        if may_be_claimed and self.claims and self.random.random() < 0.3:
            call.claim, call.claimed = self.claims.pop(self.random.randrange(len(self.claims)))
            call.mask = 0
        if stride := self.random.choice([0, 0, 1, 1, 2]):
            call.buffer = np.empty(ROOM * stride, "u1")[::stride]
        self.log.append(f"  {call}")
        return call

    def some_requests(self, most):
        """Receives that the program has started, and that no task awaits."""
        calls = [call for call in self.model.receives if call.request and not call.task]
        return self.random.sample(calls, min(most, len(calls)))

    # Keeping the reference in step

    def post(self, call):
        self.model.receives.append(call)
        return call.start(self.group)

    def supply(self, *calls):
        while not all(map(self.model.message_for, calls)):
            self.send()

    def took(self, call, outcome):
        message = self.model.take(call)
        if isinstance(outcome, nearwire.Status):
            assert (outcome.source, outcome.tag) == (message.source, message.tag), message
            outcome = pickle.loads(call.buffer[: outcome.nbytes].tobytes())
        assert outcome[0] == message.serial, f"{call} got {outcome[0]}, and not {message}"
        assert outcome == message.payload(), f"{message} has changed"

    def gave_up(self, call):
        self.log.append(f"  gave up {call}")
        self.model.give_up(call)
        call.request = None
        if call.claim:
            self.claims.append((call.claim, call.claimed))
        if call.buffer is not None:
            # The buffer is the program's again, so the message cannot depend on it.
            call.buffer[:1000] = 0

    def see_finished_tasks(self):
        for call in [call for call in self.model.receives if call.task and call.task.done()]:
            self.took(call, call.task.result())

    # Sends

    def send(self):
        message = self.new_message(self.random.choice(self.sources))
        self.log.append(f"  {message}")
        self.model.messages.append(message)
        if message.source == 0:
            start_send(self.ep, self.group, 0, message)
        else:
            self.ep.send_pickled(1, 0, message)

    async def send_to_peer(self):
        request = start_send(self.ep, self.group, 1, message := self.new_message(0))
        if request and self.random.random() < 0.3 and request.cancel():
            return
        self.sent.append(message)
        if request and self.random.random() < 0.3:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(request, self.random.choice([0, 1e-4]))

    # Blocking calls

    def receive(self):
        self.supply(call := self.new_call())
        self.took(call, call.run(self.group))

    def receive_a_view(self):
        self.supply(call := self.new_call())
        self.took(call, pickle.loads(self.group.recv_view(*call.arguments(), "u1")))

    def truncate(self):
        self.supply(call := self.new_call())
        with pytest.raises(nearwire.Truncated) as caught:
            self.group.recv(*call.arguments(), bytearray(3))
        assert caught.value.status.tag == self.model.take(call).tag

    def probe(self):
        message = self.model.message_for(call := self.new_call(may_be_claimed=False))
        probe = self.random.choice([self.group.try_probe, self.group.probe][: 1 + bool(message)])
        if status := probe(*call.arguments()):
            assert message and (status.source, status.tag) == (message.source, message.tag)

    def claim(self):
        message = self.model.message_for(call := self.new_call(may_be_claimed=False))
        claim = self.random.choice([self.group.try_claim, self.group.claim][: 1 + bool(message)])
        if claimed := claim(*call.arguments()):
            self.claims.append((claimed, self.model.take(call)))

    def interrupt(self):
        """A signal handler raises during a receive, just as its message comes."""

        def raise_it(*_):
            raise Interrupted

        if self.model.message_for(call := self.new_call(may_be_claimed=False)):
            return
        wait = self.random.choice([call.run, lambda group: call.start(group).wait()])
        signal.signal(signal.SIGUSR1, raise_it)
        actions = lambda: _thread.interrupt_main(signal.SIGUSR1), lambda: self.supply(call)
        with pytest.raises(Interrupted), once_waiting(*actions):
            wait(self.group)
        self.gave_up(call)

    def receive_on_a_thread(self):
        """Its message is a new one, or one that this thread gives up."""
        call = self.new_call()
        with ThreadPoolExecutor(1) as pool:
            outcome = pool.submit(call.run, self.group)
            while not self.model.message_for(call):
                self.random.choice([self.send, self.drop, self.cancel_a_task])()
            self.took(call, outcome.result())

    # Requests

    def start(self):
        call = self.new_call()
        call.request = self.post(call)

    def wait(self):
        for call in self.some_requests(1):
            self.supply(call)
            self.took(call, call.request.wait())

    def poll(self):
        for call in self.some_requests(1):
            with contextlib.suppress(TimeoutError):
                if self.random.random() < 0.5 or call.request.test():
                    self.took(call, call.request.wait(self.random.choice([0, 1e-4])))

    def wait_any(self):
        if calls := self.some_requests(3):
            self.supply(calls[-1])
            call = calls[nearwire.wait_any([call.request for call in calls])]
            self.took(call, call.request.wait(0))

    def wait_all(self):
        calls, timeout = self.some_requests(3), self.random.choice([None, 0, 1e-4])
        if timeout is None:
            self.supply(*calls)
        with contextlib.suppress(TimeoutError):
            outcomes = nearwire.wait_all([call.request for call in calls], timeout)
            for call, outcome in zip(calls, outcomes, strict=True):
                self.took(call, outcome)

    def drop(self):
        for call in self.some_requests(1):
            self.gave_up(call)

    def cancel(self):
        for call in self.some_requests(1):
            if not call.request.cancel():
                assert self.model.message_for(call)
                continue
            with pytest.raises(nearwire.Cancelled):
                call.request.wait()
            self.gave_up(call)

    # asyncio

    async def await_a_request(self):
        for call in self.some_requests(1):
            self.supply(call)
            self.took(call, await call.request)

    async def await_with_a_timeout(self):
        call, seconds = self.new_call(), self.random.choice([0, 1e-5, 1e-3])
        try:
            if self.random.random() < 0.5:
                self.took(call, await asyncio.wait_for(self.post(call), seconds))
            else:
                async with asyncio.timeout(seconds):
                    self.took(call, await self.post(call))
        except TimeoutError:
            self.gave_up(call)

    async def start_a_task(self):
        async def receive():
            return await call.request

        call = self.new_call()
        call.request = self.post(call)
        if self.random.random() < 0.5:
            call.task = asyncio.ensure_future(call.request)
        else:
            call.task = asyncio.create_task(receive())
            await asyncio.sleep(0)

    def cancel_a_task(self):
        if calls := [call for call in self.model.receives if call.task]:
            call = self.random.choice(calls)
            assert call.task.cancel()
            self.gave_up(call)

    async def let_tasks_run(self):
        for _ in range(self.random.randrange(4)):
            await asyncio.sleep(0)

    # The end

    def give_up_all(self):
        while self.model.receives:
            self.random.choice([self.drop, self.cancel_a_task])()

    def receive_the_rest(self):
        for claim, message in self.claims:
            assert self.group.recv_pickled(claim) == message.payload(), f"{message} has changed"
        while self.model.messages:
            call = Call(self.model.messages[0].source, 0, 0)
            self.took(call, call.run(self.group))
        assert self.group.try_probe() is None


# With how often each is chosen.
STEPS = {
    Program.send: 16,
    Program.send_to_peer: 2,
    Program.receive: 3,
    Program.receive_a_view: 1,
    Program.truncate: 1,
    Program.probe: 3,
    Program.claim: 2,
    Program.interrupt: 0.5,
    Program.receive_on_a_thread: 1,
    Program.start: 12,
    Program.wait: 2,
    Program.poll: 2,
    Program.wait_any: 1,
    Program.wait_all: 2,
    Program.drop: 5,
    Program.cancel: 2,
    Program.await_a_request: 1,
    Program.await_with_a_timeout: 2,
    Program.start_a_task: 4,
    Program.cancel_a_task: 3,
    Program.let_tasks_run: 3,
}
