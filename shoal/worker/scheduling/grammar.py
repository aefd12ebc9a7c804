"""Structured output: which tokens a request's grammar allows next. It is a function of the tokens so far."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shoal.request import Request

if TYPE_CHECKING:  # llguidance is imported on first use, since a bare GPU host may lack it
    from llguidance import LLTokenizer


class GrammarCompiler:
    """Compiles grammars for one model, beside the steps: a large one takes far longer than a step."""

    def __init__(self, folder: Path, vocabulary: int, eos_ids: Sequence[int]) -> None:
        self.threads = ThreadPoolExecutor(2, "shoal-grammars")
        self._folder = folder
        self._vocabulary = vocabulary
        self._eos_ids = list(eos_ids)

    @cached_property
    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        described = (self._folder / "tokenizer.json").read_text(encoding="utf-8")
        return LLTokenizer(described, n_vocab=self._vocabulary, eos_token=self._eos_ids)

    def find_fault(self, grammar: str) -> str | None:
        from llguidance import LLMatcher

        is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, self.tokenizer)
        return messages[0] if is_error else None


class GrammarMatcher:
    """One request's place in its grammar. Nothing but `ready` may be read until that is true."""

    def __init__(self, grammars: GrammarCompiler, request: Request) -> None:
        self.mask = b""  # a bit for each token, lowest first
        self.complete = False  # the grammar allows no more
        self.error: str | None = None
        self._request = request
        self._generated = 0
        self._compiling = grammars.threads.submit(self._compile, grammars)

    @property
    def ready(self) -> bool:
        if (done := self._compiling.done()) and (error := self._compiling.exception()):
            self.error = str(error)
        return done

    def _compile(self, grammars: GrammarCompiler) -> None:
        from llguidance import LLMatcher

        self._matcher = LLMatcher(grammars.tokenizer, self._request.grammar or "", log_level=0)
        self.advance(self._request.generated)

    def advance(self, tokens: list[int]) -> None:
        matcher = self._matcher
        matcher.consume_tokens(tokens)
        self._generated += len(tokens)
        self.mask = matcher.compute_bitmask()
        self.complete = matcher.is_stopped()
        if matcher.is_error():
            self.error = matcher.get_error().partition("\n")[0]
        elif self._generated < self._request.params.min_tokens:
            allowed = np.unpackbits(np.frombuffer(self.mask, np.uint8), bitorder="little")
            allowed[self._request.stop_ids] = 0
            if allowed.any():  # otherwise the grammar wins over min_tokens
                self.mask = np.packbits(allowed, bitorder="little").tobytes()
