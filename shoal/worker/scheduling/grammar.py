"""Structured outputs, through llguidance: the bitmask of the tokens that a request's grammar allows next.

The bitmask depends only on the tokens generated so far, so it is rebuilt after a failover by replaying them.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shoal.request import Request
from shoal.worker.loading.tokenizer import tokenizer_json

if TYPE_CHECKING:  # llguidance is imported on first use, since a bare GPU host may lack it
    from llguidance import LLMatcher, LLTokenizer


class GrammarCompiler:
    """One model's tokenizer for llguidance, and the threads that compile grammars: a large one takes many steps."""

    def __init__(self, folder: Path, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self.threads = ThreadPoolExecutor(2, "shoal-grammars")
        self._folder = folder
        self._vocab_size = vocab_size
        self._eos_ids = list(eos_ids)

    @cached_property
    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        return LLTokenizer(tokenizer_json(self._folder), n_vocab=self._vocab_size, eos_token=self._eos_ids)

    def find_error(self, grammar: str) -> str | None:
        """Return the reason why a grammar is not valid, or None if it is."""
        from llguidance import LLMatcher

        is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, self.tokenizer)
        return messages[0] if is_error else None


class GrammarMatcher:
    """One request's position in its grammar. It compiles in the background: read nothing until `is_compiled`."""

    def __init__(self, compiler: GrammarCompiler, request: Request) -> None:
        self.bitmask = b""  # a bit for each token id, least significant first
        self.is_complete = False  # the grammar allows no more text
        self.error: str | None = None
        self._request = request
        self._num_generated = 0
        self._matcher = compiler.threads.submit(self._compile, compiler)

    @property
    def is_compiled(self) -> bool:
        """Whether compiling has ended. If it failed, `error` says why."""
        if (done := self._matcher.done()) and (error := self._matcher.exception()):
            self.error = str(error)
        return done

    def _compile(self, compiler: GrammarCompiler) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(compiler.tokenizer, self._request.grammar or "", log_level=0)
        self._consume(matcher, self._request.generated)
        return matcher

    def advance(self, tokens: list[int]) -> None:
        """Consume newly generated tokens, and compute the bitmask for the next."""
        self._consume(self._matcher.result(), tokens)

    def _consume(self, matcher: "LLMatcher", tokens: list[int]) -> None:
        matcher.consume_tokens(tokens)
        self._num_generated += len(tokens)
        self.bitmask = matcher.compute_bitmask()
        self.is_complete = matcher.is_stopped()
        if matcher.is_error():
            self.error = matcher.get_error().partition("\n")[0]
        elif self._num_generated < self._request.params.min_tokens:
            allowed = np.unpackbits(np.frombuffer(self.bitmask, np.uint8), bitorder="little")
            allowed[self._request.stop_ids] = 0
            if allowed.any():  # otherwise the grammar wins over min_tokens
                self.bitmask = np.packbits(allowed, bitorder="little").tobytes()
