"""A scanner over text that arrives in pieces, for parsers that are written as if all of it were there.

Each reading method is a generator that yields while it needs more text, so a parser is a generator too:

    if (yield from scanner.match("<think>")):
        reasoning = yield from scanner.read_until("</think>")

No method decides anything before the text settles it. So the result does not depend on how the text was cut, and
each character is looked at only a fixed number of times.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from shoal.api.text.formats import split_markup

T = TypeVar("T")
Reading = Generator[None, None, T]

_WHITESPACE = re.compile(r"\s*")


class Scanner:
    """A position in a growing text. Set `is_ended` once no more will come, and then no method waits."""

    def __init__(self) -> None:
        self.is_ended = False
        self.was_cut = False  # a `match` has failed only because the text ended
        self._text = ""  # the unread text is `_text[_at:]`
        self._at = 0
        self._taken: list[str] = []

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def mark(self) -> int:
        """The present position, for `since` and `rewind`."""
        return len(self._taken)

    def since(self, mark: int) -> str:
        """The text that was read after `mark`."""
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        text = self.since(mark)
        del self._taken[mark:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def take(self, length: int) -> str:
        """Read this many characters, which `peek` or `sees` has shown to be there."""
        piece = self._text[self._at : self._at + length]
        self._at += len(piece)
        if piece:
            self._taken.append(piece)
        return piece

    def peek(self) -> Reading[str]:
        """The next character, which stays unread. It is empty at the text's end."""
        while self._at == len(self._text) and not self.is_ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, literal: str) -> Reading[bool]:
        """Whether exactly this text comes next. It stays unread."""
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal and literal.startswith(ahead):
            if self.is_ended:
                self.was_cut = True
                break
            yield
        return ahead == literal

    def read_run(self, run: re.Pattern[str]) -> Reading[str]:
        """Read all the next characters of one class. `run` is like `[a-z]*`."""
        start = self.mark()
        while True:
            found = run.match(self._text, self._at)
            self.take(len(found[0]) if found else 0)
            if self._at < len(self._text) or self.is_ended:
                return self.since(start)
            yield

    def skip_whitespace(self) -> Reading[str]:
        return self.read_run(_WHITESPACE)

    def match(self, markup: str) -> Reading[bool]:
        """Read this markup if it comes next, with any whitespace before each of its units. Otherwise read nothing."""
        start = self.mark()
        for unit in split_markup(markup):
            if not unit.isspace():
                yield from self.skip_whitespace()
                if not (yield from self.sees(unit)):
                    self.rewind(start)
                    return False
                self.take(len(unit))
        return True

    def sees_markup(self, markup: str) -> Reading[bool]:
        """Whether `match` would succeed. Nothing is read."""
        start = self.mark()
        found = yield from self.match(markup)
        self.rewind(start)
        return found

    def stream_until(self, literal: str, receive: Callable[[str], object]) -> Reading[bool]:
        """Pass on the text before `literal` as it comes, and return whether that was found. It stays unread.

        An empty `literal` is never found.
        """
        while (end := self._text.find(literal, self._at) if literal else -1) < 0:
            unread = len(self._text) - self._at
            lengths = () if self.is_ended else range(min(len(literal) - 1, unread), 0, -1)
            held = next((length for length in lengths if self._text.endswith(literal[:length])), 0)
            receive(self.take(unread - held))
            if self.is_ended:
                return False
            yield
        receive(self.take(end - self._at))
        return True

    def read_until(self, literal: str) -> Reading[str]:
        """Read `literal` and return the text before it. Raise ValueError if the text ends first."""
        pieces: list[str] = []
        if not (yield from self.stream_until(literal, pieces.append)):
            self.was_cut = True
            raise ValueError(f"no {literal}")
        self.take(len(literal))
        return "".join(pieces)
