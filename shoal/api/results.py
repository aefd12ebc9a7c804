"""The prompt type, and the results that `Engine` and `Client` return."""

from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from shoal.api.chat import Chat
from shoal.request import Logprob

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

# Text to continue, token ids, chat messages with a role and content, or a Chat.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Chat
NormalisedPrompt = str | Sequence[int] | Chat
EmbeddingInput = str | Sequence[int]  # a text, or its token ids
NOT_A_PROMPT = "a prompt must be text, a list of token ids, or a list of chat messages"
NOT_AN_EMBEDDING_INPUT = "it must be text in valid Unicode, or a list of token ids"


def normalise_prompt(prompt: Prompt) -> NormalisedPrompt:
    """Turn a list of messages into a `Chat`, and leave any other prompt as it is."""
    is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
    return Chat(prompt) if is_chat else prompt  # type: ignore[arg-type, return-value]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A function call that the model made.

    Attributes:
        id: The value for `tool_call_id` in the message that returns the function's result.
        name: The function's name.
        arguments: The function's arguments, as JSON text.
    """

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Usage:
    """The token counts of one prompt and its choices.

    Attributes:
        prompt_tokens: The prompt's length.
        completion_tokens: The tokens generated, summed over all choices.
        cached_tokens: The prompt tokens that every choice found in the prefix cache.
        moved_tokens: Further prompt tokens whose KV some choice reused from other positions of a cached text. That
            reuse is approximate, and is off unless `cache_reuse` is set.
    """

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    moved_tokens: int = 0


@dataclass(slots=True)
class Choice:
    """One of a prompt's `n` outputs. In a stream, it is a delta: only what is new since that output's last delta.

    Attributes:
        index: Which of the `n` outputs this is, from 0.
        text: The generated text, without reasoning and tool calls.
        token_ids: All generated tokens, including a stop token that ended the output.
        logprobs: One entry for each token id, if `SamplingParams.logprobs` is set.
        prompt_logprobs: One entry for each prompt token but the first, if `SamplingParams.prompt_logprobs` is set.
        finish_reason: "stop", "length", "tool_calls" or "abort". None until the output ends.
        usage: The whole request's token counts. Only the last delta of a stream has them.
        reasoning: The model's reasoning text, if its format for that is known.
        tool_calls: The function calls that the model made. A call is never split between deltas.
        weight_version: The version of the weights that made the last token.
        weight_versions: The version of each run of tokens, by the index of the run's first token in the whole output.
            It has one entry unless the output spans a weight update. A delta has only the runs that start in it.
    """

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None
    usage: Usage | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    weight_version: str = field(default="", compare=False)
    weight_versions: dict[int, str] = field(default_factory=dict, compare=False)

    def extend(self, piece: "Choice") -> None:
        """Append `piece`, the next delta of the same output."""
        self.text += piece.text
        self.reasoning += piece.reasoning
        self.tool_calls += piece.tool_calls
        self.token_ids += piece.token_ids
        self.logprobs += piece.logprobs
        self.prompt_logprobs += piece.prompt_logprobs
        self.finish_reason = piece.finish_reason
        self.weight_version = piece.weight_version
        self.weight_versions |= piece.weight_versions


@dataclass(frozen=True)
class Completion:
    """The full result for one prompt. `text`, `token_ids` and the other properties are those of the first choice.

    Attributes:
        choices: The prompt's `n` outputs, in order of their index.
        usage: The token counts.
    """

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

    @property
    def weight_version(self) -> str:
        return self.choices[0].weight_version

    @property
    def weight_versions(self) -> dict[int, str]:
        return self.choices[0].weight_versions


@dataclass(frozen=True, eq=False)
class Embeddings:
    """The result of an embedding request.

    Attributes:
        vectors: A float32 NumPy array with one row for each input, in the inputs' order.
        usage: The token counts, summed over the inputs.
        weight_versions: The version of the weights for each run of inputs, by the index of the run's first input.
            It has one entry unless the request spans a weight update.
    """

    vectors: "npt.NDArray[np.float32]"
    usage: Usage
    weight_versions: dict[int, str] = field(default_factory=dict)

    @property
    def weight_version(self) -> str:
        """The version of the weights that embedded the last input."""
        return self.weight_versions[max(self.weight_versions)] if self.weight_versions else ""


def version_runs(versions: Iterable[tuple[int, str]]) -> dict[int, str]:
    """Of (index, weight version) pairs in order, those at which a version starts."""
    return dict(next(run) for _, run in groupby(versions, itemgetter(1)))


async def collect(deltas: AsyncIterable[Choice]) -> Completion:
    """Read a stream to its end, and join each choice's deltas."""
    choices: dict[int, Choice] = {}
    usage = Usage()
    async for delta in deltas:
        choices.setdefault(delta.index, Choice(delta.index)).extend(delta)
        usage = delta.usage or usage
    return Completion([choices[index] for index in sorted(choices)], usage)
