"""The bodies of /v1/messages and /v1/messages/count_tokens, and their translation into a `Chat`."""

import logging
import re
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt

from shoal.api.anthropic.content import Message, TextBlock, Tool
from shoal.api.chat import Chat
from shoal.api.protocol.blocks import UNSUPPORTED_IN_BLOCKS, cap_max_tokens
from shoal.api.protocol.body import (
    Items,
    Options,
    SamplingBody,
    Unsupported,
    refuse_misspelt,
    sampling_params,
    text_as,
)
from shoal.api.protocol.history import History
from shoal.errors import RequestError
from shoal.request import SamplingParams

_log = logging.getLogger("shoal")
# Claude Code opens the system prompt with this line. It differs between requests, so it would defeat prefix caching.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Labels for the client's own records, and advice on caching, billing and speed.
_HINTS = frozenset(
    {
        "betas",
        "billing_policy",
        "cache_control",
        "context_management",
        "diagnostics",
        "fallback_credit_token",
        "fallbacks",
        "inference_geo",
        "metadata",
        "server_timeout_minutes",
        "service_tier",
        "speed",
        "user_profile_id",
        "workspace_id",
    }
)
_UNSUPPORTED = UNSUPPORTED_IN_BLOCKS | {
    "compaction": Unsupported("ask the model for a summary"),
    "container": Unsupported("this server runs no tools"),
    "mcp_servers": Unsupported("this server runs no tools", ([],)),
    "resumption": Unsupported("send the answer so far as the last message", ({"type": "disabled"},)),
    "thread": Unsupported("this server stores nothing; send the whole conversation as messages"),
}


class ToolChoice(Options):
    """Whether the model may or must call a tool."""

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def chat_choice(self) -> str | dict[str, Any]:
        if self.type == "tool" and not self.name:
            raise RequestError("tool_choice needs the name of a tool")
        return _TOOL_CHOICES.get(self.type) or {"type": "function", "function": {"name": self.name}}


class Thinking(Options):
    """Whether the model reasons. `budget_tokens` and `display` are hints."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: StrictInt | None = None
    display: str | None = None


class OutputFormat(Options):
    """A JSON schema for the answer."""

    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Options):
    """The reasoning effort, and the form of the answer."""

    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensBody(SamplingBody):
    """The body of /v1/messages/count_tokens: that of /v1/messages, in which `max_tokens` may be left out."""

    HINTS = _HINTS
    UNSUPPORTED = _UNSUPPORTED

    messages: Items[Message] = Field(min_length=1)
    max_tokens: StrictInt | None = Field(None, ge=0)
    system: Annotated[Items[TextBlock], text_as("text")] = Field(default_factory=list)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    stop_sequences: Items[Annotated[str, Field(min_length=1, max_length=1024)]] | None = Field(None, max_length=64)
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def read_with_chat(cls, given: object) -> tuple[Self, Chat, SamplingParams]:
        body = cls.read(given)
        return body, body._chat(), body._params()

    def _chat(self) -> Chat:
        history = History()
        if system := "\n".join(filter(None, (_BILLING_HEADER.sub("", block.text) for block in self.system))):
            history.add_text("system", system)
        last_user = max((i for i, message in enumerate(self.messages) if message.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            if message.clear_at == "never" or index >= last_user:
                message.add_to(history, f"messages.{index}")
        messages = history.messages()
        last = messages[-1] if messages else {}
        is_prefill = last.get("role") == "assistant" and bool(last["content"]) and "tool_calls" not in last
        return Chat(
            messages,
            [tool.function() for tool in self._all_tools()],
            self.tool_choice.chat_choice(),
            not self.tool_choice.disable_parallel_tool_use,
            continue_final_message=is_prefill,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self._reasoning_effort(),
        )

    def _all_tools(self) -> list[Tool]:
        """`tools`, and those that system messages define. A later definition replaces an earlier one."""
        defined = {tool.name: tool for message in self.messages for tool in message.defined_tools()}
        return [*(tool for tool in self.tools if tool.name not in defined), *defined.values()]

    def _reasoning_effort(self) -> str | None:
        """The latest effort that is set. None leaves it to the chat template, and the API's default is high."""
        efforts = (message.output_config.effort for message in reversed(self.messages))
        effort = next(filter(None, efforts), self.output_config.effort or None)
        if self.thinking is None:
            return effort
        return "none" if self.thinking.type == "disabled" else effort or "high"

    def _params(self) -> SamplingParams:
        given = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        formats = {name: {"json": each.json_schema, "strict": True} for name, each in given.items() if each}
        max_tokens = cap_max_tokens(self.max_tokens)
        return sampling_params(self._sampling_fields(), formats, max_tokens=max_tokens, stop=self.stop_sequences)


class MessagesBody(CountTokensBody):
    """The body of /v1/messages."""

    max_tokens: StrictInt = Field(ge=0)


def without_beta_fields(body: object) -> object:
    """The body of a request with an `anthropic-beta` header, without its unknown fields. A misspelt one is refused.

    Betas add fields with most releases of Claude Code, which would stop working if those were refused.
    """
    if not isinstance(body, dict):
        return body
    unknown = refuse_misspelt(body, MessagesBody.known_fields())
    for name in unknown:
        _warn_once(name[:100])
    return {name: value for name, value in body.items() if name not in unknown}


@lru_cache(maxsize=256)
def _warn_once(name: str) -> None:
    _log.warning("Warning: requests to /v1/messages have the unknown beta field %r, which is ignored.", name)
