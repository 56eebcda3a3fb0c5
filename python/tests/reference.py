"""The rules of matching, written for clarity. Nothing is matched until somebody asks, so a receive
that is given up cannot have had any effect."""

import random
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Message:
    serial: int
    source: int
    tag: int
    size: int

    def payload(self):
        block = random.Random(self.serial).randbytes(251)
        return self.serial, (block * (self.size // 251 + 1))[: self.size]


@dataclass(eq=False)
class Receive:
    """`source` may be `None` for any. One with a `claimed` message takes only that."""

    source: int | None
    tag: int
    mask: int
    claimed: Message | None = None

    def matches(self, message):
        return self.source in (None, message.source) and not (self.tag ^ message.tag) & self.mask


@dataclass
class Matcher:
    # Both have the oldest first, and only those whose outcome the program has not taken.
    messages: list[Message] = field(default_factory=list)
    receives: list[Receive] = field(default_factory=list)

    def message_for(self, receive):
        """What `receive` would take now. If it has not been posted, it counts as the newest."""
        left = list(self.messages)
        for each in *self.receives, receive:
            message = each.claimed or next(filter(each.matches, left), None)
            if each is receive:
                return message
            if message in left:
                left.remove(message)

    def give_up(self, receive):
        if receive in self.receives:
            self.receives.remove(receive)

    def take(self, receive):
        message = self.message_for(receive)
        assert message, f"{receive} has finished with no message to take"
        self.give_up(receive)
        if not receive.claimed:
            self.messages.remove(message)
        return message
