"""The response format of /v1/completions."""

from collections import Counter
from functools import partial
from typing import Any

from shoal.api.frontend import Frontend
from shoal.api.openai.bodies import CompletionBody
from shoal.api.openai.handler import ChoicesHandler
from shoal.api.openai.logprobs import TextOffsets, clamp_logprob, offsets_in_prompt
from shoal.api.results import Choice
from shoal.request import Logprob


class CompletionHandler(ChoicesHandler):
    """Handles one request to /v1/completions."""

    _ID_PREFIX = "cmpl"
    _OBJECT_TYPES = ("text_completion", "text_completion")

    def __init__(self, frontend: Frontend, raw_body: object) -> None:
        body = CompletionBody.read(raw_body)
        super().__init__(frontend, body, body.prompts(), body.params())
        self._echo = body.echo
        self._echoes_prompt |= bool(body.echo)
        self._echoed_top_logprobs: dict[int, list[Any]] = {}  # by prompt
        self._echoed: list[tuple[str, list[int]]] = []  # with `echo`, each prompt's text and its tokens' offsets
        self._text_offsets: dict[int, TextOffsets] = {}  # by choice
        self._text_lengths = Counter[int]()  # for each choice, the characters sent so far

    async def prepare(self) -> None:
        await super().prepare()
        for index, tokens in enumerate(self.prompt_token_ids if self._echo else ()):
            self._echoed.append(await self._frontend.process_input(len(tokens), partial(self._echo_prompt, index)))

    def _echo_prompt(self, index: int) -> tuple[str, list[int]]:
        """A prompt's text and, if logprobs are wanted, where each of its tokens starts in that text."""
        tokenizer, params = self._frontend.tokenizer, self._params
        original, tokens = self._prompts[index], self.prompt_token_ids[index]
        if not self._has_text:
            return "", [0] * len(tokens)
        is_verbatim = isinstance(original, str) and not params.truncate_prompt_tokens
        text = str(original) if is_verbatim else tokenizer.decode(tokens)
        if params.logprobs is None:
            return text, []
        if is_verbatim:
            return text, offsets_in_prompt(tokenizer, text, params.add_special_tokens is not False)
        return text, list(map(TextOffsets(tokenizer, [], skip_special=False).add, tokens))

    def _format_content(self, delta: Choice, is_first: bool) -> dict[str, Any]:
        if self._params.logprobs is None:
            echoed = self._echoed[delta.index // self._params.n][0] if is_first and self._echo else ""
            return {"text": echoed + delta.text, "logprobs": None}
        text, tokens, entries = delta.text, delta.token_ids, list[Logprob | None](delta.logprobs)
        prompt_index, echoed = delta.index // self._params.n, ""
        prompt, offsets = self.prompt_token_ids[prompt_index], list[int]()
        if is_first and self._echo:
            echoed, offsets = self._echoed[prompt_index]
            text, tokens, entries = echoed + text, prompt + tokens, [*self._prompt_logprobs(delta), *entries]
        top_logprobs = list(map(self._format_top_logprobs, delta.logprobs))
        if is_first and self._echo:
            top_logprobs[:0] = self._format_prompt(delta, self._format_top_logprobs, self._echoed_top_logprobs)
        if is_first and self._has_text:
            context = [] if self._frontend.supervisor.state.model.has_encoder else prompt
            skip_special = self._params.skip_special_tokens
            self._text_offsets[delta.index] = TextOffsets(self._frontend.tokenizer, context, skip_special, len(echoed))
        offset_of = self._text_offsets[delta.index].add if self._has_text else lambda _: 0
        offsets = [*offsets, *map(offset_of, delta.token_ids)]
        self._text_lengths[delta.index] += len(text)
        if delta.finish_reason:  # the tokens of a stop string are not in the text
            offsets = [min(offset, self._text_lengths[delta.index]) for offset in offsets]
        logprobs = {
            "tokens": list(map(self._token_text, tokens)),
            "token_logprobs": [entry and clamp_logprob(entry.logprob) for entry in entries],
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _format_top_logprobs(self, entry: Logprob) -> dict[str, float]:
        """Logprobs by token text. Of tokens with one text, the chosen or likeliest has it, and the others their ids."""
        owners, top = {self._token_text(entry.token_id): entry.token_id}, {}
        for token, value in (*entry.top, (entry.token_id, entry.logprob)):
            text = self._token_text(token)
            top[text if owners.setdefault(text, token) == token else f"token_id:{token}"] = clamp_logprob(value)
        return top
