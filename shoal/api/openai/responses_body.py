"""The body of /v1/responses, and its translation into a `Chat` and `SamplingParams`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt

from shoal.api.chat import Chat
from shoal.api.openai import fields
from shoal.api.openai.bodies import NamedSchema, ResponseFormat
from shoal.api.openai.responses_tools import TOOL_SEARCH, FlatTools, Tool, ToolChoice, custom_arguments, flat_name
from shoal.api.protocol.blocks import UNSUPPORTED_IN_BLOCKS, cap_max_tokens
from shoal.api.protocol.body import Items, Options, Part, SamplingBody, sampling_params, text_as
from shoal.api.protocol.history import History
from shoal.errors import RequestError
from shoal.request import SamplingParams


class TextPart(Part):
    """A part of an item's content. Images, audio and files are refused."""

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"]
    text: str = ""
    refusal: str = ""


_Content = Annotated[Items[TextPart], text_as("input_text"), Field(default_factory=list)]


def _join(parts: Sequence[TextPart]) -> str:
    return "\n".join(part.text or part.refusal for part in parts)


class MessageItem(Part):
    """A message, for which `type` may be left out."""

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class AgentMessageItem(Part):
    """A message between Codex's agents, which the model reads as a user's."""

    type: Literal["agent_message"]
    content: _Content


class ReasoningItem(Part):
    """The model's reasoning in an earlier turn. Another server's `encrypted_content` is ignored."""

    type: Literal["reasoning"]
    content: _Content
    summary: _Content


class CallItem(Part):
    """A tool call in an earlier turn: with `arguments` for a function, or with `input` for a custom tool."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str = Field(min_length=1)
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""


class CallOutputItem(Part):
    """The result of a tool call."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: _Content


class ToolSearchItem(Part):
    """A search for tools in an earlier turn."""

    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: str | dict[str, Any] = ""


class WebSearchItem(Part):
    """The record of a search by another server. It holds no results, and is ignored."""

    type: Literal["web_search_call"]


class ToolsItem(Part):
    """Tools that are declared in the input, or that a search found. They join those of `tools`."""

    type: Literal["additional_tools", "tool_search_output"]
    call_id: str = ""
    tools: Items[Tool]


def _typed_items(given: Any) -> Any:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


_Item = (
    MessageItem
    | AgentMessageItem
    | ReasoningItem
    | CallItem
    | CallOutputItem
    | ToolSearchItem
    | WebSearchItem
    | ToolsItem
)
_ToolChoice = Annotated[ToolChoice, BeforeValidator(lambda given: {"type": given} if isinstance(given, str) else given)]


def _add_item(history: History, item: _Item) -> None:
    if isinstance(item, MessageItem):
        history.add_text(item.role, _join(item.content))
    elif isinstance(item, AgentMessageItem):
        history.add_text("user", _join(item.content))
    elif isinstance(item, ReasoningItem):
        history.add_reasoning(_join(item.content or item.summary))
    elif isinstance(item, CallItem):
        arguments = item.arguments if item.type == "function_call" else custom_arguments(item.input)
        history.add_call(item.call_id, flat_name(item.namespace, item.name), arguments)
    elif isinstance(item, CallOutputItem):
        history.add_result(item.call_id, _join(item.output))
    elif isinstance(item, ToolSearchItem):
        history.add_call(item.call_id, TOOL_SEARCH, item.arguments)
    elif item.type == "tool_search_output":
        history.add_result(item.call_id, f"Tools found: {', '.join(FlatTools(item.tools).names()) or 'none'}")


class TextFormat(Options):
    """Whether the answer is plain text or JSON."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False

    def structured_outputs(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema is None:
            raise RequestError("text.format needs a schema")
        named = None if self.json_schema is None else NamedSchema(schema=self.json_schema, strict=self.strict)
        return ResponseFormat(type=self.type, json_schema=named).structured_outputs()


class TextOptions(Options):
    """The form of the answer. `verbosity` is a hint."""

    format: TextFormat = TextFormat.model_validate({})
    verbosity: str | None = None


class ReasoningOptions(Options):
    """How much the model reasons. `summary` is a hint: the reasoning is returned whole."""

    effort: str | None = None
    summary: str | None = None


class ResponsesBody(SamplingBody):
    """The body of /v1/responses."""

    HINTS = fields.OPENAI_HINTS | fields.VLLM_HINTS | fields.RESPONSES_HINTS
    UNSUPPORTED = fields.VLLM_UNSUPPORTED | fields.RESPONSES_UNSUPPORTED | UNSUPPORTED_IN_BLOCKS

    input: Annotated[Items[Annotated[_Item, Field(discriminator="type")]], BeforeValidator(_typed_items)]
    instructions: str | None = None
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    max_output_tokens: StrictInt | None = Field(None, ge=1)
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Items[str] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    truncation: Literal["auto", "disabled"] = "disabled"  # a hint: input that is too long is refused with either
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def flat_tools(self) -> FlatTools:
        declared = [tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools]
        return FlatTools([*self.tools, *declared])

    def chat(self, tools: FlatTools) -> Chat:
        history = History()
        if self.instructions:
            history.add_text("system", self.instructions)
        for item in self.input:
            _add_item(history, item)
        if not (messages := history.messages()):
            raise RequestError("input must be text, or a list with at least one message")
        return Chat(
            messages,
            tools.functions(),
            tools.chat_choice(self.tool_choice),
            self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )

    def params(self) -> SamplingParams:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("include: message.output_text.logprobs is not supported: use /v1/chat/completions")
        formats = {"text.format": self.text.format.structured_outputs()}
        return sampling_params(self._sampling_fields(), formats, max_tokens=cap_max_tokens(self.max_output_tokens))
