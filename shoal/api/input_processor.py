"""Input processing: from a prompt and its sampling parameters to validated requests for the workers."""

import secrets
from functools import lru_cache, partial
from typing import NamedTuple

from shoal.api.chat import Chat
from shoal.api.output_plan import OutputPlan, plan_output
from shoal.api.output_processor import OutputProcessor
from shoal.api.results import NormalisedPrompt
from shoal.api.text.detokenizer import Detokenizer
from shoal.api.text.formats import split_markup
from shoal.api.text.grammar_builder import GrammarBuilder, MakeGrammar
from shoal.api.text.tokenizer import NO_TOKENIZER, ModelTokenizer, context_length_error
from shoal.cache.hashing import digest
from shoal.errors import RequestError
from shoal.request import Request, SamplingParams

_NO_SEED = -1  # as in vLLM and llama.cpp


def _refuse_too_many_messages(chat: Chat, limit: int) -> None:
    """Refuse a chat that cannot fit before rendering it, which takes quadratic time with some chat templates."""
    count = sum(bool(message["content"].strip()) + len(message.get("tool_calls", ())) for message in chat.messages)
    if count > limit:
        fault = f"the chat has {count} messages and tool calls, more than the {limit} tokens allowed"
        raise context_length_error(fault, count, 0, limit)


def _find_special_tokens(tokenizer: ModelTokenizer, text: str) -> dict[int, str]:
    return {id_: token for id_, token in tokenizer.special_tokens.items() if token in text} if text else {}


class ProcessedInput(NamedTuple):
    """A request's choices, before `InputProcessor.add_grammar`."""

    choices: list[OutputProcessor]
    make_grammar: MakeGrammar | None


class InputProcessor:
    """Tokenises prompts, and checks requests against the model. Any thread may call `process`.

    `grammars` is None if the model cannot give structured output.
    """

    def __init__(
        self, tokenizer: ModelTokenizer, grammars: GrammarBuilder | None, max_model_len: int, has_encoder: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._grammars = grammars
        self._max_model_len = max_model_len
        self._has_encoder = has_encoder
        # It is cached because all the prompts of a request have the same stop strings.
        self._special_tokens_in = lru_cache(maxsize=128)(partial(_find_special_tokens, tokenizer))

    def process(
        self, prompt: NormalisedPrompt, params: SamplingParams, request_id: str, *, clamp_max_tokens: bool = False
    ) -> ProcessedInput:
        """Make a `Request` for each of the `n` choices, each inside the processor that will read its outputs.

        With `clamp_max_tokens`, a `max_tokens` that does not fit after the prompt is lowered, and not refused.
        """
        tokenizer, chat = self._tokenizer, prompt if isinstance(prompt, Chat) else None
        tokens = self._tokenize(prompt, params)
        max_tokens = self._resolve_max_tokens(len(tokens), params, clamp_max_tokens)
        stop_ids = sorted({*params.stop_token_ids, *(() if params.ignore_eos else tokenizer.eos_ids)})
        self._validate(tokens, params, stop_ids)
        plan = plan_output(tokenizer, chat, tokens, params.structured_outputs)
        if not params.detokenize:
            if chat and chat.callable_functions and not chat.parallel_tool_calls:
                raise RequestError(
                    "parallel_tool_calls=false needs detokenize, since it finds a call's end in the text"
                )
            plan = OutputPlan(plan.make_grammar)

        # An answer is a text of its own, so its first token has no leading space, unless a grammar asks for one.
        is_new_text = self._has_encoder or (chat and not chat.continue_final_message and not params.structured_outputs)
        preceding_tokens = [] if is_new_text else tokens
        kept = self._special_tokens_in(plan.markup).keys() - stop_ids
        masked = self._special_tokens_in("\n".join(params.stop))
        content_stops = self._content_stops(params.stop, plan)
        seed = str(secrets.randbits(63) if params.seed in (None, _NO_SEED) else params.seed).encode()
        backend, choices = tokenizer.backend if params.detokenize else None, []
        for index in range(params.n):
            choice_id = f"{request_id}/{index}" if params.n > 1 else request_id
            choice_seed = int.from_bytes(digest(seed, index.to_bytes(4))[:8])
            request = Request(choice_id, tokens, params, max_tokens, stop_ids, choice_seed, scores_prompt=not index)
            detokenizer = Detokenizer(backend, preceding_tokens, params.skip_special_tokens, kept, masked)
            choices.append(OutputProcessor(index, request, detokenizer, plan.make_parser(), content_stops))
        return ProcessedInput(choices, plan.make_grammar)

    async def add_grammar(self, processed: ProcessedInput) -> list[OutputProcessor]:
        """Build the choices' grammar, if they have one, and return them. Cancelling this stops the work."""
        if processed.make_grammar:
            if self._grammars is None:
                raise RequestError(
                    "structured output and forced or strict tool calls need a tokenizer and an eos_token_id"
                )
            grammar = await self._grammars.build(processed.make_grammar)
            for choice in processed.choices:
                choice.request.grammar = grammar
        return processed.choices

    def _tokenize(self, prompt: NormalisedPrompt, params: SamplingParams) -> list[int]:
        """The prompt's tokens, cut from the left if `truncate_prompt_tokens` is set. -1 keeps as many as fit."""
        limit, keep = self._max_model_len, params.truncate_prompt_tokens
        if isinstance(prompt, Chat) and keep is None:
            _refuse_too_many_messages(prompt, limit)
        tokens = self._tokenizer.encode(prompt, params.add_special_tokens, limit=limit, truncate=keep is not None)
        if keep is None:
            return tokens
        return tokens[-(max(1, limit - (params.max_tokens or 1)) if keep < 0 else keep) :]

    def _resolve_max_tokens(self, prompt_length: int, params: SamplingParams, clamp: bool) -> int:
        """The request's `max_tokens`, which by default is all that `max_model_len` leaves after the prompt."""
        limit = self._max_model_len
        available = limit - prompt_length
        wanted = None if clamp and (params.max_tokens or 0) > available else params.max_tokens
        needed = max(params.min_tokens, 1) if wanted is None else wanted
        if not prompt_length:
            raise RequestError("the prompt is empty: it needs at least one token")
        if available < min(needed, 1):
            fault = (
                f"the prompt has {prompt_length} tokens, but a prompt and its answer may have {limit} together: "
                f"shorten it to {limit - min(max(needed, 0), limit // 2)} or fewer"
            )
            raise context_length_error(fault, prompt_length, needed, limit)
        if needed > available:
            name = "min_tokens" if wanted is None else "max_tokens"
            fault = (
                f"the prompt's {prompt_length} tokens and {name} of {needed} exceed the limit of {limit}: "
                f"set {name} to {available} or fewer"
            )
            raise context_length_error(fault, prompt_length, needed, limit)
        return available if wanted is None else wanted

    def _validate(self, tokens: list[int], params: SamplingParams, stop_ids: list[int]) -> None:
        tokenizer = self._tokenizer
        tokenizer.validate_ids("the prompt", tokens)
        tokenizer.validate_ids("logit_bias", list(params.logit_bias or ()))
        tokenizer.validate_ids("stop_token_ids", params.stop_token_ids)
        if params.min_tokens and len(stop_ids) == tokenizer.vocab_size:
            raise RequestError("min_tokens cannot be met, since every token is among stop_token_ids")
        if params.stop and tokenizer.backend is None:
            raise RequestError(f"{NO_TOKENIZER}, so there is no text to stop at: use stop_token_ids")
        if self._has_encoder and params.prompt_logprobs is not None:
            raise RequestError("this model encodes its prompt and does not predict it, so it has no prompt logprobs")

    def _content_stops(self, stops: tuple[str, ...], plan: OutputPlan) -> tuple[str, ...]:
        """The stop strings that apply only to content: all but those that name a special token or a tag."""
        if plan.is_plain:
            return ()

        def names_tag(stop: str) -> bool:
            return any(unit[0] in "<[" and len(unit) > 1 and unit in plan.markup for unit in split_markup(stop))

        return tuple(stop for stop in stops if not (names_tag(stop) or self._special_tokens_in(stop)))
