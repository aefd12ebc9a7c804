"""A builder of grammars in llguidance's dialect of Lark, for text in which some tags are special tokens."""

import re
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from shoal.api.text.formats import to_json
from shoal.api.text.grammar_checks import dump_schema
from shoal.errors import RequestError
from shoal.request import MAX_SCHEMA_CHARACTERS

ANY_TEXT = "/(?s:.*)/"  # it never matches a special token

# llguidance's lexer takes the longest match and never goes back, so it would fail on one literal that begins another.
# Whole words, quoted strings and single characters do not have that fault.
_LEXEME = re.compile(r'"(?:[^"\\]|\\.)+"|\w+|.', re.DOTALL)


class LarkGrammar:
    """Collects rules. Its methods return expressions, to be joined with spaces or `|`.

    `special_tokens` has the id of each token, by its text, that llguidance matches by id and never as text.
    The rules may have `max_size` characters.
    """

    def __init__(self, special_tokens: Mapping[str, int], max_size: int) -> None:
        self._max_size = max_size
        self._special_tokens = special_tokens
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._size = 0

    def new_name(self) -> str:
        """A name for a rule that refers to itself, and so needs it before `define`."""
        self._rules.append("")
        return f"r{len(self._rules)}"

    def define(self, name: str, expression: str) -> str:
        self._size += len(expression)
        if self._size > self._max_size:
            raise RequestError(
                f"the tools that a call is forced among may take at most {MAX_SCHEMA_CHARACTERS} characters"
            )
        self._rules.append(f"{name}: {expression}")
        return name

    def rule(self, expression: str, options: str = "") -> str:
        """The name of a rule for this expression."""
        if (key := (expression, options)) not in self._names:
            self._names[key] = self.new_name()
            self.define(self._names[key] + options, expression or '""')
        return self._names[key]

    def terminal(self, expression: str) -> str:
        """The name of a lexeme for this expression of regexes and strings."""
        if (key := (expression, "terminal")) not in self._names:
            self._names[key] = self.define(self.new_name().upper(), expression)
        return self._names[key]

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {dump_schema(schema)}")

    def literal(self, text: str) -> str:
        """Exactly this text, which holds no special token."""
        return " ".join(map(to_json, _LEXEME.findall(text)))

    def markup(self, markup: str) -> str:
        """Exactly this markup, with its special tokens."""
        parts = enumerate(self._special.split(markup))
        return self.rule(
            " ".join(f"<[{self._special_tokens[p]}]>" if i % 2 else self.literal(p) for i, p in parts).strip()
        )

    def text_until(self, close: str, text: str = ANY_TEXT) -> str:
        """Text that matches the regex `text`, and then the markup `close`, which ends it at its first occurrence."""
        plain = self._special.split(close, maxsplit=1)[0]
        body = self.terminal(f"({text}) {to_json(plain)}" if plain else text)
        if plain == close:
            return self.rule(body, "[lazy]")
        return f"{body} {self.markup(close.removeprefix(plain))}"

    def build(self, start: str) -> str:
        return LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *filter(None, self._rules)]))
