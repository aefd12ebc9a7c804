"""/v1/completions."""

from collections import Counter
from typing import Any

from shoal.api.frontend import Frontend
from shoal.api.openai.bodies import CompletionBody
from shoal.api.openai.call import Call, finite
from shoal.api.results import Choice
from shoal.request import Logprob


class CompletionCall(Call):
    _ID_PREFIX = "cmpl"
    _OBJECTS = ("text_completion", "text_completion")

    def __init__(self, frontend: Frontend, given: object) -> None:
        body = CompletionBody.read(given)
        super().__init__(frontend, body, body.prompts(), body.params())
        self._echo = body.echo
        self._offsets = Counter[int]()  # for each choice, the characters of its tokens so far

    def _format(self, piece: Choice, is_first: bool) -> dict[str, Any]:
        text, tokens, scores = piece.text, piece.token_ids, list[Logprob | None](piece.logprobs)
        if is_first and self._echo:
            number = piece.index // self._params.n
            given, prompt = self._prompts[number], self.generations[number].prompt
            verbatim = isinstance(given, str) and not self._params.truncate_prompt_tokens
            text = (str(given) if verbatim else self._frontend.vocabulary.decode(prompt)) + text
            tokens, scores = prompt + tokens, [None, *piece.prompt_logprobs, *scores]
        wanted = self._params.logprobs is not None
        return {"text": text, "logprobs": self._logprobs(piece.index, tokens, scores) if wanted else None}

    def _logprobs(self, index: int, tokens: list[int], scores: list[Logprob | None]) -> dict[str, Any]:
        names, offsets = list(map(self._spell, tokens)), []
        for name in names:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(name)
        return {
            "tokens": names,
            "token_logprobs": [score and finite(score.logprob) for score in scores],
            "top_logprobs": [score and self._top(score) for score in scores],
            "text_offset": offsets,
        }

    def _top(self, score: Logprob) -> dict[str, float]:
        return {self._spell(token): finite(value) for token, value in (*score.top, (score.token_id, score.logprob))}
