"""Input processing: from a prompt and its sampling parameters to validated requests for the workers."""

import secrets

from shoal.api.chat import Chat
from shoal.api.output_processor import OutputProcessor
from shoal.api.results import NormalisedPrompt
from shoal.api.text.detokenizer import Detokenizer
from shoal.api.text.grammar import refuse_if_unsafe, structured_output_grammar, tool_call_grammar
from shoal.api.text.parsers import ForcedToolCallParser, OutputParser, TemplateParser
from shoal.api.text.response_templates import require_tool_call_parser
from shoal.api.text.tokenizer import ModelTokenizer, context_length_error
from shoal.cache.hashing import digest
from shoal.errors import RequestError
from shoal.request import Request, SamplingParams
from shoal.worker.scheduling.grammar import GrammarCompiler

# A parser sees this much of the prompt's end, where the chat template may have opened a tag such as <think>.
_PROMPT_SUFFIX_TOKENS = 4096
_NO_SEED = -1  # as in vLLM and llama.cpp


class InputProcessor:
    """Tokenises prompts, and checks requests against the model. Any thread may use it.

    `grammars` is None if the model cannot give structured output.
    """

    def __init__(
        self, tokenizer: ModelTokenizer, grammars: GrammarCompiler | None, max_model_len: int, has_encoder: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._grammars = grammars
        self._max_model_len = max_model_len
        self._has_encoder = has_encoder

    def process(
        self, prompt: NormalisedPrompt, params: SamplingParams, request_id: str, *, clamp_max_tokens: bool = False
    ) -> list[OutputProcessor]:
        """Make a `Request` for each of the `n` choices, each inside the processor that will read its outputs.

        With `clamp_max_tokens`, a `max_tokens` that does not fit after the prompt is lowered, and not refused.
        """
        tokenizer, chat = self._tokenizer, prompt if isinstance(prompt, Chat) else None
        tokens = self._tokenize(prompt, params)
        max_tokens = self._resolve_max_tokens(len(tokens), params, clamp_max_tokens)
        stop_ids = sorted({*params.stop_token_ids, *(() if params.ignore_eos else tokenizer.eos_ids)})
        self._validate(tokens, params, stop_ids)
        grammar = self._make_grammar(chat, params)

        # Output that follows a grammar has none of the model's own markup.
        template = tokenizer.response_template if chat and not grammar else None
        prompt_suffix = tokenizer.decode(tokens[-_PROMPT_SUFFIX_TOKENS:]) if template else ""
        skip_special = params.skip_special_tokens and not (template and tokenizer.markup_has_special_tokens)
        preceding_tokens = [] if self._has_encoder else tokens
        seed = str(secrets.randbits(63) if params.seed in (None, _NO_SEED) else params.seed).encode()
        choices = []
        for index in range(params.n):
            choice_id = f"{request_id}/{index}" if params.n > 1 else request_id
            choice_seed = int.from_bytes(digest(seed, index.to_bytes(4))[:8])
            request = Request(choice_id, tokens, params, max_tokens, stop_ids, choice_seed, grammar=grammar)
            parser = ForcedToolCallParser(chat) if chat and chat.forces_call else OutputParser()
            if chat and template:
                parser = TemplateParser(chat, template, prompt_suffix)
            detokenizer = Detokenizer(tokenizer.backend, preceding_tokens, skip_special)
            choices.append(OutputProcessor(index, request, detokenizer, parser))
        return choices

    def _tokenize(self, prompt: NormalisedPrompt, params: SamplingParams) -> list[int]:
        """The prompt's tokens, cut from the left if `truncate_prompt_tokens` is set. -1 keeps as many as fit."""
        limit, keep = self._max_model_len, params.truncate_prompt_tokens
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
            raise RequestError("this model has no tokenizer files, so it has no text to stop at: use stop_token_ids")
        if self._has_encoder and params.prompt_logprobs is not None:
            raise RequestError("this model encodes its prompt and does not predict it, so it has no prompt logprobs")

    def _make_grammar(self, chat: Chat | None, params: SamplingParams) -> str | None:
        """The validated grammar for a forced tool call or for structured output. None if the output is free."""
        if chat and chat.tools and chat.tool_choice == "auto":
            self._validate_auto_tool_choice()
        if chat and chat.forces_call:
            if params.structured_outputs:
                raise RequestError("a forced tool call has its own form: leave out the response's format")
            grammar = tool_call_grammar(chat)
        elif params.structured_outputs:
            grammar = structured_output_grammar(params.structured_outputs)
        else:
            return None
        if self._grammars is None:
            raise RequestError("structured output needs a model with a tokenizer.json and an eos_token_id")
        refuse_if_unsafe(grammar)
        if fault := self._grammars.find_error(grammar):
            raise RequestError(f"the grammar is not valid: {fault:.500}")
        return grammar

    def _validate_auto_tool_choice(self) -> None:
        require_tool_call_parser()
        if not self._tokenizer.supports_auto_tool_choice:
            raise RequestError(
                "this model has no known format for calling tools by its own choice: set tool_choice to required, "
                "or to a function"
            )
