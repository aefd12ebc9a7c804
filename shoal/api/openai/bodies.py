"""The request bodies of the HTTP API, as pydantic models. A null counts as an unset field."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from shoal.api.chat import Chat
from shoal.api.results import Prompt
from shoal.errors import RequestError
from shoal.request import MAX_LOGPROBS, SamplingParams

_DEFAULT_COMPLETION_TOKENS = 16
_GUIDED_FIELDS = ("json", "regex", "choice", "grammar")  # vLLM's older names for structured_outputs, after "guided_"

_TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
_Prompts = (
    str | _TokenIds | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[_TokenIds], Field(fail_fast=True)]
)


class StreamOptions(BaseModel):
    """Which chunks of a stream carry the usage: a last one of its own, or all."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(BaseModel):
    """The `json_schema` object of a response format."""

    json_schema: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    """OpenAI's way to ask for JSON output."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def structured_outputs(self) -> dict[str, Any] | None:
        """The same constraint, as a value for `SamplingParams.structured_outputs`."""
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        if self.json_schema is None:
            raise RequestError("response_format needs json_schema.schema")
        return {"json": self.json_schema.json_schema}


class Body(BaseModel):
    """The base of all request bodies."""

    model: str | None = None

    @classmethod
    def read(cls, body: object) -> Self:
        """Validate parsed JSON, and raise RequestError for its first fault."""
        if not isinstance(body, dict):
            raise RequestError("the body must be a JSON object")
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
        if first["loc"][:1] == ("prompt",):
            raise RequestError("prompt must be text, a list of token ids, or a list of either")
        raise RequestError(f"{'.'.join(map(str, first['loc'])) or 'the body':.200}: {first['msg']}")


class GenerationBody(Body):
    """The fields that completions and chat share. Any field that is not named here is one of `SamplingParams`."""

    model_config = ConfigDict(extra="allow")

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    request_id: str | None = Field(None, pattern=r"^[!-~]{1,128}$")
    # Accepted and ignored: they are labels for the client's own records.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def _sampling_params(self, **overrides: object) -> SamplingParams:
        """The body's sampling fields, under the `overrides` that are not None."""
        values = {key: value for key, value in (self.model_extra or {}).items() if value is not None}
        if values.pop("best_of", values.get("n", 1)) != values.get("n", 1):
            raise RequestError("best_of is not supported: ask for n choices with logprobs, and pick one")
        if values.get("stop") in ("", [""]):
            del values["stop"]
        formats = [{name: values.pop(f"guided_{name}")} for name in _GUIDED_FIELDS if f"guided_{name}" in values]
        response_format = self.response_format.structured_outputs() if self.response_format else None
        formats += [spec for spec in (response_format, values.get("structured_outputs")) if spec is not None]
        if len(formats) > 1:
            raise RequestError("only one of response_format, structured_outputs and the guided_ fields may be set")
        values |= {key: value for key, value in overrides.items() if value is not None}
        return SamplingParams.from_dict(values | {"structured_outputs": formats[0] if formats else None})


class CompletionBody(GenerationBody):
    """The body of /v1/completions."""

    prompt: _Prompts
    echo: bool | None = None

    def prompts(self) -> list[Prompt]:
        is_list = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return self.prompt if is_list else [self.prompt]  # type: ignore[return-value, list-item]

    def params(self) -> SamplingParams:
        extra = self.model_extra or {}
        return self._sampling_params(
            max_tokens=_DEFAULT_COMPLETION_TOKENS if extra.get("max_tokens") is None else None,
            prompt_logprobs=extra.get("logprobs") if self.echo and extra.get("prompt_logprobs") is None else None,
        )


class ChatFields(Body):
    """The fields that make a `Chat`, which chat completions and /tokenize share."""

    messages: list[dict[str, Any]] | None = Field(None, fail_fast=True)
    tools: list[dict[str, Any]] | None = Field(None, fail_fast=True)
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None

    def chat(self) -> Chat:
        given = {name: getattr(self, name) for name in Chat.__dataclass_fields__}
        if self.reasoning_effort:
            effort = {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
            given["chat_template_kwargs"] = effort | (self.chat_template_kwargs or {})
        given["messages"] = self.messages or []
        return Chat(**{name: value for name, value in given.items() if value is not None})


class ChatBody(GenerationBody, ChatFields):
    """The body of /v1/chat/completions."""

    max_completion_tokens: StrictInt | None = None
    logprobs: bool | None = None
    top_logprobs: StrictInt | None = Field(None, ge=0, le=MAX_LOGPROBS)
    # Clients send these defaults. Their other values ask for what Shoal does not have.
    store: Literal[False] | None = None
    service_tier: Literal["auto", "default"] | None = None
    modalities: list[Literal["text"]] | None = None

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        top = (self.top_logprobs or 0) if self.logprobs else None
        return self._sampling_params(max_tokens=self.max_completion_tokens, logprobs=top)


class TokenizeBody(ChatFields):
    """The body of /tokenize: either `prompt` or `messages`."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    @classmethod
    def read_with_prompt(cls, given: object) -> tuple[Self, Prompt]:
        body = cls.read(given)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("give either prompt or messages")
        return body, body.chat() if body.prompt is None else body.prompt


class DetokenizeBody(Body):
    """The body of /detokenize."""

    tokens: _TokenIds
