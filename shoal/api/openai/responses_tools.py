"""The tools of the Responses API, as the plain functions that a chat template knows."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from pydantic import Field

from shoal.api.protocol.body import Items, Part
from shoal.errors import RequestError

TOOL_SEARCH = "tool_search"  # the name of its function
_DEFAULT_NAMESPACE = "functions"  # prompts refer to its tools by their bare names
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class FunctionTool(Part):
    """A function that takes JSON arguments."""

    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class CustomFormat(Part):
    """The form of a custom tool's input: any text, or text that follows a grammar."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Part):
    """A tool that takes free text. The model sees a function whose one argument, `input`, is that text."""

    type: Literal["custom"]
    name: str = Field(min_length=1)
    description: str = ""
    format: CustomFormat = CustomFormat(type="text")


class Namespace(Part):
    """A named group of tools, such as those of one MCP server."""

    type: Literal["namespace"]
    name: str = Field(min_length=1)
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class WebSearch(Part):
    """OpenAI's own search. Codex offers it by default, so it is left out of the prompt rather than refused."""

    type: Literal["web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11"]


class ToolSearch(Part):
    """A search for further tools, which the client runs. The model sees a function of this name."""

    type: Literal["tool_search"]
    execution: Literal["client", "server"] = "server"
    description: str = ""
    parameters: dict[str, Any] | None = None


Tool = Annotated[FunctionTool | CustomTool | Namespace | ToolSearch | WebSearch, Field(discriminator="type")]


class NamedTool(Part):
    """A reference to one tool, or to all those of a namespace."""

    type: Literal["function", "custom", "namespace"]
    name: str
    namespace: str | None = None


class ToolChoice(Part):
    """Which tools the model may or must call. A plain word such as "auto" stands for an object of that type."""

    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Annotated[NamedTool | WebSearch, Field(discriminator="type")]] = Field(default_factory=list)


class CalledTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    item_type: str = "function_call"  # of its calls


def flat_name(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


def custom_arguments(text: str) -> str:
    """A custom tool's input, as the JSON arguments of its function."""
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """The input in the arguments of a custom tool's function. Any other arguments go to the tool as they are."""
    with suppress(msgspec.DecodeError, ValueError):
        [text] = msgspec.json.decode(arguments, type=dict[str, str]).values()
        return text
    return arguments


class FlatTools:
    """A request's tools as functions for a `Chat`, and the way back from a function's name to its tool.

    A tool that is declared again, as by a second search, replaces the earlier one in its place.
    """

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._functions: dict[str, dict[str, Any]] = {}
        self._by_flat_name: dict[str, CalledTool] = {}
        for tool in tools:
            if isinstance(tool, Namespace):
                for index, member in enumerate(tool.tools):  # the namespace's description is shown once
                    self._add_member(member, tool.name, "" if index else tool.description)
            elif isinstance(tool, FunctionTool | CustomTool):
                self._add_member(tool)
            elif isinstance(tool, ToolSearch) and tool.execution == "client":  # a server has no tools left to find
                called = CalledTool(TOOL_SEARCH, None, "tool_search_call")
                self._add(called, [tool.description], parameters=tool.parameters)

    def _add_member(self, tool: FunctionTool | CustomTool, namespace: str | None = None, preface: str = "") -> None:
        paragraphs = [preface, tool.description]
        if isinstance(tool, FunctionTool):
            self._add(CalledTool(tool.name, namespace), paragraphs, parameters=tool.parameters, strict=tool.strict)
            return
        if tool.format.type == "grammar":
            paragraphs.append(f"The input must follow this {tool.format.syntax} grammar:\n{tool.format.definition}")
        self._add(CalledTool(tool.name, namespace, "custom_tool_call"), paragraphs, parameters=_CUSTOM_PARAMETERS)

    def _add(self, tool: CalledTool, paragraphs: list[str], **schema: object) -> None:
        name = flat_name(tool.namespace, tool.name)
        if self._by_flat_name.setdefault(name, tool) != tool:
            raise RequestError(f"tools: two different tools would both be shown to the model as {name!r:.200}")
        function = {"name": name, "description": "\n\n".join(filter(None, paragraphs)), **schema}
        self._functions[name] = {key: value for key, value in function.items() if value}

    def functions(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": function} for function in self._functions.values()]

    def names(self) -> list[str]:
        return list(self._functions)

    def called(self, name: str) -> CalledTool:
        """The tool behind a name that the model wrote. A name that it made up is passed on as a function's."""
        return self._by_flat_name.get(name) or CalledTool(name)

    def chat_choice(self, choice: ToolChoice) -> str | dict[str, Any]:
        """The same choice, as a `Chat` takes it."""
        if choice.type in ("function", "custom"):
            if not choice.name:
                raise RequestError("tool_choice needs the name of a tool")
            return _reference(flat_name(choice.namespace, choice.name))
        if choice.type != "allowed_tools":
            return choice.type
        named = [tool for tool in choice.tools if isinstance(tool, NamedTool)]
        namespaces = {tool.name for tool in named if tool.type == "namespace"}
        names = [flat_name(tool.namespace, tool.name) for tool in named if tool.type != "namespace"]
        names += [name for name, tool in self._by_flat_name.items() if tool.namespace in namespaces]
        if not names and choice.mode == "auto":
            return "none"
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": list(map(_reference, names))}}


def _reference(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}
