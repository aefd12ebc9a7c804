"""What callers get back, whichever door they use."""

from collections.abc import AsyncIterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shoal.api.chat import Chat
from shoal.request import Logprob

# Text to continue, token ids, or chat messages with a role and content.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Chat
NOT_A_PROMPT = "a prompt must be text, a list of token ids, or a list of chat messages"


def as_chat(prompt: Prompt) -> str | Sequence[int] | Chat:
    """Turns a list of messages into a Chat, and leaves other prompts as they are."""
    is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
    return Chat(prompt) if is_chat else prompt  # type: ignore[arg-type, return-value]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0  # over all choices
    cached_tokens: int = 0  # prompt tokens that no choice had to compute
    moved_tokens: int = 0  # others, which some choice took from elsewhere in a cached text. That is approximate


@dataclass(slots=True)
class Choice:
    """One answer to a prompt or, in a stream, the next piece of it."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)  # one for each token id, if asked for
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # from the prompt's second token
    finish_reason: str | None = None  # "stop", "length", "tool_calls" or "abort"
    usage: Usage | None = None  # on the last piece of a stream
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # each comes whole

    def extend(self, piece: "Choice") -> None:
        self.text += piece.text
        self.reasoning += piece.reasoning
        self.tool_calls += piece.tool_calls
        self.token_ids += piece.token_ids
        self.logprobs += piece.logprobs
        self.prompt_logprobs += piece.prompt_logprobs
        self.finish_reason = piece.finish_reason


@dataclass(frozen=True)
class Completion:
    """A whole answer. Its properties are those of the first choice."""

    choices: list[Choice]
    usage: Usage

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def logprobs(self) -> list[Logprob]:
        return self.choices[0].logprobs

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        return self.choices[0].prompt_logprobs

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason


async def collect(pieces: AsyncIterable[Choice]) -> Completion:
    choices: dict[int, Choice] = {}
    usage = Usage()
    async for piece in pieces:
        choices.setdefault(piece.index, Choice(piece.index)).extend(piece)
        usage = piece.usage or usage
    return Completion([choices[index] for index in sorted(choices)], usage)
