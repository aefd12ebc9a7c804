"""The response format of /v1/completions."""

from collections import Counter
from typing import Any

from shoal.api.frontend import Frontend
from shoal.api.openai.bodies import CompletionBody
from shoal.api.openai.handler import RequestHandler, clamp_logprob
from shoal.api.results import Choice
from shoal.request import Logprob


class CompletionHandler(RequestHandler):
    """Handles one request to /v1/completions."""

    _ID_PREFIX = "cmpl"
    _OBJECT_TYPES = ("text_completion", "text_completion")

    def __init__(self, frontend: Frontend, raw_body: object) -> None:
        body = CompletionBody.read(raw_body)
        super().__init__(frontend, body, body.prompts(), body.params())
        self._echo = body.echo
        self._text_offsets = Counter[int]()  # for each choice, the characters of its tokens so far

    def _format_content(self, delta: Choice, is_first: bool) -> dict[str, Any]:
        text, tokens, entries = delta.text, delta.token_ids, list[Logprob | None](delta.logprobs)
        if is_first and self._echo:
            prompt_index = delta.index // self._params.n
            original, prompt = self._prompts[prompt_index], self.prompt_token_ids[prompt_index]
            verbatim = isinstance(original, str) and not self._params.truncate_prompt_tokens
            text = (str(original) if verbatim else self._frontend.tokenizer.decode(prompt)) + text
            tokens, entries = prompt + tokens, [None, *delta.prompt_logprobs, *entries]
        has_logprobs = self._params.logprobs is not None
        return {"text": text, "logprobs": self._format_logprobs(delta.index, tokens, entries) if has_logprobs else None}

    def _format_logprobs(self, index: int, tokens: list[int], entries: list[Logprob | None]) -> dict[str, Any]:
        texts, offsets = list(map(self._token_text, tokens)), []
        for text in texts:
            offsets.append(self._text_offsets[index])
            self._text_offsets[index] += len(text)
        return {
            "tokens": texts,
            "token_logprobs": [entry and clamp_logprob(entry.logprob) for entry in entries],
            "top_logprobs": [entry and self._format_top_logprobs(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _format_top_logprobs(self, entry: Logprob) -> dict[str, float]:
        return {
            self._token_text(token): clamp_logprob(value)
            for token, value in (*entry.top, (entry.token_id, entry.logprob))
        }
