"""The bodies of /v1/completions, /v1/chat/completions, /tokenize and /detokenize, as pydantic models."""

from typing import Any, Literal, Self

from pydantic import Field, StrictInt

from shoal.api.chat import Chat
from shoal.api.openai import fields
from shoal.api.openai.legacy_functions import function_call_to_tool_choice, with_tool_messages
from shoal.api.protocol.body import Body, Items, Options, Part, SamplingBody, sampling_params
from shoal.api.results import Prompt
from shoal.errors import RequestError
from shoal.request import MAX_LOGPROBS, SamplingParams

_DEFAULT_COMPLETION_TOKENS = 16
_GUIDED_FIELDS = ("json", "regex", "choice", "grammar")  # vLLM's older names for structured_outputs, after "guided_"


class StreamOptions(Options):
    """Which chunks of a stream carry the usage: a last one of its own, or all."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Part):
    """The `json_schema` object of a response format."""

    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Part):
    """OpenAI's way to ask for JSON output."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def structured_outputs(self) -> dict[str, Any] | None:
        """The same constraint, as a value for `SamplingParams.structured_outputs`."""
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        if self.json_schema is None:
            raise RequestError("response_format needs json_schema.schema")
        return {"json": self.json_schema.json_schema, "strict": self.json_schema.strict}


class GenerationBody(SamplingBody):
    """The fields that completions and chat share."""

    HINTS = fields.OPENAI_HINTS | fields.VLLM_HINTS
    UNSUPPORTED = fields.VLLM_UNSUPPORTED

    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    @classmethod
    def known_fields(cls) -> list[str]:
        return [*super().known_fields(), "best_of", *(f"guided_{name}" for name in _GUIDED_FIELDS)]

    def _sampling_params(self, **overrides: object) -> SamplingParams:
        """The body's sampling fields, under the `overrides` that are not None."""
        values = self._sampling_fields()
        if values.pop("best_of", values.get("n", 1)) != values.get("n", 1):
            raise RequestError("best_of is not supported: ask for n choices with logprobs, and pick one")
        if values.get("stop") in ("", [""]):
            del values["stop"]
        if isinstance(spec := values.get("structured_outputs"), dict):  # vLLM's clients write out its unset keys
            values["structured_outputs"] = {
                key: value
                for key, value in spec.items()
                if value not in (None, False) and key not in fields.STRUCTURED_OUTPUT_HINTS
            }
        formats: dict[str, Any] = {
            key: {name: values.pop(key)} for name in _GUIDED_FIELDS if (key := f"guided_{name}") in values
        }
        formats["response_format"] = self.response_format.structured_outputs() if self.response_format else None
        return sampling_params(values, formats, **overrides)


class CompletionBody(GenerationBody):
    """The body of /v1/completions."""

    UNSUPPORTED = fields.VLLM_UNSUPPORTED | fields.COMPLETION_UNSUPPORTED

    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    echo: bool | None = None

    @classmethod
    def _describe_fault(cls, path: str, message: str) -> str:
        if path.partition(".")[0] == "prompt":
            return "prompt must be text, a list of token ids, or a list of either"
        return super()._describe_fault(path, message)

    def prompts(self) -> list[Prompt]:
        is_list = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return self.prompt if is_list else [self.prompt]  # type: ignore[return-value, list-item]

    def params(self) -> SamplingParams:
        extra = self.model_extra or {}
        return self._sampling_params(
            max_tokens=None if "max_tokens" in extra else _DEFAULT_COMPLETION_TOKENS,
            prompt_logprobs=extra.get("logprobs") if self.echo and "prompt_logprobs" not in extra else None,
        )


class ChatFields(Body):
    """The fields that make a `Chat`, which chat completions and /tokenize share."""

    messages: Items[dict[str, Any]] | None = None
    tools: Items[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    documents: Items[dict[str, Any]] | None = None
    functions: Items[dict[str, Any]] | None = None  # the older form of `tools`, with at most one call in an answer
    function_call: str | dict[str, Any] | None = None

    def chat(self) -> Chat:
        given = {name: getattr(self, name, None) for name in Chat.__dataclass_fields__}
        given["messages"] = with_tool_messages(self.messages or [])
        documents = {"documents": self.documents} if self.documents else {}
        given["chat_template_kwargs"] = documents | (self.chat_template_kwargs or {})
        if self.functions:
            if self.tools:
                raise RequestError("only one of tools and functions may be set")
            given["tools"] = [{"type": "function", "function": function} for function in self.functions]
            given["parallel_tool_calls"] = False
        if self.function_call:
            given["tool_choice"] = function_call_to_tool_choice(self.function_call)
        return Chat(**{name: value for name, value in given.items() if value is not None})


class ChatBody(GenerationBody, ChatFields):
    """The body of /v1/chat/completions."""

    HINTS = GenerationBody.HINTS | fields.CHAT_HINTS
    UNSUPPORTED = fields.VLLM_UNSUPPORTED | fields.CHAT_UNSUPPORTED

    max_completion_tokens: StrictInt | None = None
    logprobs: bool | None = None
    top_logprobs: StrictInt | None = Field(None, ge=0, le=MAX_LOGPROBS)
    include_reasoning: bool = True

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

    tokens: Items[StrictInt]
