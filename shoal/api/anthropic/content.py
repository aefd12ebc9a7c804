"""The messages, content blocks and tools in a request to the Messages API."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from shoal.api.protocol.body import Items, Options, Part, text_as
from shoal.api.protocol.history import History
from shoal.errors import RequestError


class Tool(Part):
    """A function. A tool that Anthropic defines or runs, such as its web search, has another type and is refused."""

    type: Literal["custom"] = "custom"
    name: str = Field(min_length=1)
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False

    def function(self) -> dict[str, Any]:
        given = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return {"type": "function", "function": {k: v for k, v in (given | {"strict": self.strict}).items() if v}}


class TextBlock(Part):
    """Plain text."""

    type: Literal["text"]
    text: str


class ToolReferenceBlock(Part):
    """A tool that a search found. The model is shown every tool from the start, so only its name is added."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class TextSource(Part):
    """The source of a document that is plain text."""

    type: Literal["text"]
    data: str


class DocumentBlock(Part):
    """A document. One that is not plain text, such as a PDF, is refused."""

    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class SearchResultBlock(Part):
    """A passage that the client's own search found."""

    type: Literal["search_result"]
    title: str
    source: str
    content: Items[TextBlock]

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, _join(self.content)])


class ChangedTool(Part):
    """The tool of a `ToolChangeBlock`: the name of a known one, or the definition of a new one."""

    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: Tool | None = None


class ToolChangeBlock(Part):
    """Offers or withdraws a tool within a conversation. A chat has one list of tools, so the model is told in words."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    @property
    def text(self) -> str:
        when = "now" if self.type == "tool_addition" else "no longer"
        return f"The tool {(self.tool.definition or self.tool).name} is {when} available."


_Text = TextBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock | ToolChangeBlock


class ThinkingBlock(Part):
    """The model's reasoning in an earlier turn. Its signature is not checked, and redacted reasoning is ignored."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Part):
    """A tool call in an earlier turn."""

    type: Literal["tool_use"]
    id: str
    name: str = Field(min_length=1)
    input: dict[str, Any] | str = ""


class ToolResultBlock(Part):
    """The result of a tool call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[Annotated[_Text, Field(discriminator="type")]], text_as("text")] = Field(
        default_factory=list
    )
    is_error: bool = False


_Block = Annotated[_Text | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class TurnConfig(Options):
    """The options that a system message may change."""

    effort: str | None = None


class Message(Part):
    """One turn. Claude Code also sends system messages among them, which keep their place."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_Block], text_as("text")] = Field(default_factory=list)
    output_config: TurnConfig = TurnConfig()
    clear_at: Literal["never", "next_user_message"] = "never"  # when a system message stops being shown

    def defined_tools(self) -> list[Tool]:
        changed = [block.tool for block in self.content if isinstance(block, ToolChangeBlock)]
        return [tool.definition for tool in changed if tool.definition]

    def add_to(self, history: History, where: str) -> None:
        """Add its blocks. Tool results come before a user's text, since they must follow their calls."""
        if not self.model_fields_set & {"content", "output_config"}:
            raise RequestError(f"{where}.content: Field required")
        for block in self.content:
            if isinstance(block, _Text):
                continue
            if self.role != ("user" if isinstance(block, ToolResultBlock) else "assistant"):
                raise RequestError(f"{where}.content: a {block.type} block does not belong in a {self.role} message")
            if isinstance(block, ThinkingBlock):
                history.add_reasoning(block.thinking)
            elif isinstance(block, ToolUseBlock):
                history.add_call(block.id, block.name, block.input)
            else:
                history.add_result(block.tool_use_id, "Error: " * block.is_error + _join(block.content))
        texts = [block for block in self.content if isinstance(block, _Text)]
        if texts or (self.role == "user" and not self.content):
            history.add_text(self.role, _join(texts))


def _join(blocks: Sequence[_Text]) -> str:
    return "\n".join(block.text for block in blocks)
