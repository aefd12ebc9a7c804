"""Input processing for embeddings: from texts or token ids to validated requests for the workers."""

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral

from shoal.api.embedding.pooling_config import PoolingConfig
from shoal.api.results import NOT_AN_EMBEDDING_INPUT, EmbeddingInput
from shoal.api.text.tokenizer import ModelTokenizer
from shoal.errors import ContextLengthError, RequestError
from shoal.request import PoolingParams, Request, SamplingParams

MAX_INPUTS = 2048  # in one request
# A text that will be truncated is first cut to this, which bounds the time to tokenise it.
_MAX_CHARACTERS_PER_TOKEN = 1024


def validate_num_inputs(count: int) -> None:
    if not 1 <= count <= MAX_INPUTS:
        raise RequestError(f"there are {count} inputs, but a request takes from 1 to {MAX_INPUTS}")


def _is_token_ids(given: object) -> bool:
    if not isinstance(given, Collection) or isinstance(given, bytes | Mapping):
        return False
    kinds = set(map(type, given))
    return bool not in kinds and all(issubclass(kind, Integral) for kind in kinds)


class EmbeddingInputProcessor:
    """Tokenises the inputs of an embedding request, none of which may exceed `max_tokens`. Any thread may use it."""

    def __init__(self, tokenizer: ModelTokenizer, config: PoolingConfig, max_tokens: int) -> None:
        self.config = config
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens

    def process(
        self, inputs: Sequence[EmbeddingInput], params: PoolingParams, request_id: str, first_index: int = 0
    ) -> list[Request]:
        """Make a `Request` for each input. It generates nothing, and names the positions to pool."""
        validate_num_inputs(len(inputs))
        prompt = self._prompt(params.prompt_name)
        num_prompt_tokens = self._count_prompt_tokens(prompt)
        sampling = SamplingParams(
            max_tokens=0, priority=params.priority, cache_salt=params.cache_salt, model=params.model
        )
        requests = []
        for index, given in enumerate(inputs, first_index):
            try:
                tokens = self._tokenize(given, prompt, params)
            except RequestError as error:
                error.args = (f"input {index}: {error}",)
                raise
            pooled = self.config.pooled_positions(len(tokens), num_prompt_tokens if isinstance(given, str) else 0)
            requests.append(Request(f"{request_id}-{index}", tokens, sampling, 0, [], 0, pooled=pooled))
        return requests

    def _prompt(self, name: str | None) -> str:
        prompts, name = self.config.prompts, name or self.config.default_prompt_name
        if name is not None and name not in prompts:
            raise RequestError(f"prompt_name is {name!r:.100}, but this model has {', '.join(prompts) or 'no prompts'}")
        return "" if name is None else prompts[name]

    def _count_prompt_tokens(self, prompt: str) -> int:
        """The tokens that stand before an input's own: the prompt's, and the special tokens before those."""
        if not prompt or self._tokenizer.backend is None:
            return 0
        is_special = self._tokenizer.backend.encode(prompt).special_tokens_mask
        return max((position + 1 for position, special in enumerate(is_special) if not special), default=0)

    def _tokenize(self, given: EmbeddingInput, prompt: str, params: PoolingParams) -> list[int]:
        limit, keep = self._max_tokens, params.truncate_prompt_tokens
        keep = None if keep is None else limit if keep < 0 else min(keep, limit)
        if isinstance(given, str):
            text = (prompt + given).lower() if self.config.lower_case else prompt + given
            tokens = self._encode(text, keep, params.add_special_tokens)
        elif not _is_token_ids(given):
            raise RequestError(NOT_AN_EMBEDDING_INPUT)
        elif params.prompt_name:
            raise RequestError("prompt_name is for text, not for token ids")
        else:
            tokens = self._tokenizer.encode(given)[:keep]
        if not tokens:
            raise RequestError("it is empty, but needs at least one token")
        if len(tokens) > limit:
            message = (
                f"it has {len(tokens)} tokens, but this model's maximum context length is {limit} tokens: shorten it, "
                "or set truncate_prompt_tokens to -1 to embed its start"
            )
            raise ContextLengthError(message, len(tokens), 0, limit)
        self._tokenizer.validate_ids("it", tokens)
        return tokens

    def _encode(self, text: str, keep: int | None, add_special_tokens: bool) -> list[int]:
        """A text's tokens. If there are more than `keep`, its end is cut off, but not the special tokens after that."""
        tokenizer = self._tokenizer
        if keep is None:
            return tokenizer.encode(text, add_special_tokens, limit=self._max_tokens)
        tokens = tokenizer.encode(text[: keep * _MAX_CHARACTERS_PER_TOKEN], add_special_tokens)
        if len(tokens) <= keep:
            return tokens
        closing = self._closing_tokens() if add_special_tokens else []
        return [*tokens[: max(keep - len(closing), 0)], *closing][-keep:]

    def _closing_tokens(self) -> list[int]:
        """The special tokens that the tokenizer puts after a text."""
        assert self._tokenizer.backend is not None
        return list(self._tokenizer.backend.encode("a").ids[self._count_prompt_tokens("a") :])
