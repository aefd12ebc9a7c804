"""The request path that every door shares: tokenise, check against the model, submit."""

import asyncio
import secrets
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing
from functools import partial
from typing import Any, TypeVar

from shoal.api.chat import Chat
from shoal.api.generation import Answer, Generation
from shoal.api.kv_events import event_to_dict
from shoal.api.monitoring.metrics import Metrics
from shoal.api.results import Prompt, as_chat
from shoal.api.text.detokenizer import Detokenizer
from shoal.api.text.grammar import refuse_if_unsafe, structured_grammar, tool_grammar
from shoal.api.text.replies import ForcedCalls, ParsedReply, Reply
from shoal.api.text.tokenizer import ModelTokenizer, TokenizerFiles
from shoal.cache.hashing import digest
from shoal.cluster.supervision.supervisor import Supervisor
from shoal.config import EngineConfig
from shoal.errors import RequestError
from shoal.request import Request, SamplingParams
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.scheduling.grammar import GrammarCompiler

T = TypeVar("T")

# By its length, input is worked on in the event loop, on any thread, or on one thread that takes it in turn.
_INLINE_LENGTH, _LONG_LENGTH = 4096, 200_000
_PROMPT_END_TOKENS = 4096  # that a reply's parser is shown, for what the template has already begun


def _length(prompt: object) -> int:
    if isinstance(prompt, Chat):
        return sum(len(message["content"]) + 1 for message in prompt.messages)
    return len(prompt) if isinstance(prompt, Sized) else 0


class Frontend:
    """Starting blocks. After that, use it from the one event loop that awaits `supervisor.run()`."""

    def __init__(self, cleanup: ExitStack, config: EngineConfig) -> None:
        checkpoint = Checkpoint.pin(config.model, config.revision)
        self.model_name = config.served_model_name or config.model
        folder = checkpoint.folder()
        with ThreadPoolExecutor(1) as thread:  # while Ray starts
            files = thread.submit(TokenizerFiles.read, folder)
            self.supervisor = Supervisor(cleanup, config, checkpoint, vetted=files)
        model = self.supervisor.fleet.model
        self.vocabulary = ModelTokenizer(files.result(), model.vocabulary, model.eos_ids)
        can_guide = model.eos_ids and (folder / "tokenizer.json").exists()
        self._grammars = GrammarCompiler(folder, model.vocabulary, model.eos_ids) if can_guide else None
        self.metrics = Metrics(self.model_name)
        self._revision = checkpoint.commit
        self._has_encoder = model.has_encoder
        self._long_lane = ThreadPoolExecutor(1, "shoal-long-input")
        cleanup.callback(self._long_lane.shutdown, wait=False, cancel_futures=True)

    async def run(self) -> None:
        """Carry requests to the workers and outputs back, until cancelled."""
        await self.supervisor.run()

    async def work_on(self, length: int, work: Callable[[], T], *, is_slow: bool = False) -> T:
        """Streams go on meanwhile, and long input neither holds up short input nor takes its memory all at once."""
        if length <= _INLINE_LENGTH and not is_slow:
            return work()
        return await asyncio.get_running_loop().run_in_executor(
            self._long_lane if length > _LONG_LENGTH else None, work
        )

    async def tokenize(self, prompt: Prompt, add_special_tokens: bool | None = None) -> list[int]:
        given, limit = as_chat(prompt), self.supervisor.max_model_len
        encode = partial(self.vocabulary.encode, given, add_special_tokens, limit=limit)
        return await self.work_on(_length(given), encode, is_slow=isinstance(given, Chat))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        if self.vocabulary.backend is None:
            raise RequestError("this model has no tokenizer files, so it has no text")
        await self.work_on(len(tokens), partial(self.vocabulary.check_ids, "tokens", tokens))
        return await self.work_on(len(tokens), partial(self.vocabulary.decode, tokens))

    async def prepare(self, prompt: Prompt, params: SamplingParams, name: str | None = None) -> Generation:
        """Whatever is wrong with a request is raised here, before anything is sent or streamed."""
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not a {type(params).__name__}")
        given = as_chat(prompt)
        work = partial(self._answers, given, params, name or uuid.uuid4().hex)
        answers = await self.work_on(
            _length(given), work, is_slow=isinstance(given, Chat) or bool(params.structured_outputs)
        )
        return Generation(self.supervisor, self.metrics, answers)

    def _answers(self, prompt: str | Sequence[int] | Chat, params: SamplingParams, name: str) -> list[Answer]:
        vocabulary, chat = self.vocabulary, prompt if isinstance(prompt, Chat) else None
        tokens = self._prompt_tokens(prompt, params)
        max_tokens = self._answer_length(len(tokens), params)
        vocabulary.check_ids("the prompt", tokens)
        vocabulary.check_ids("logit_bias", list(params.logit_bias or ()))
        vocabulary.check_ids("stop_token_ids", params.stop_token_ids)
        stop_ids = sorted({*params.stop_token_ids, *(() if params.ignore_eos else vocabulary.eos_ids)})
        if params.min_tokens and len(stop_ids) == vocabulary.size:
            raise RequestError("min_tokens cannot be met, since every token is among stop_token_ids")
        if params.stop and vocabulary.backend is None:
            raise RequestError("this model has no tokenizer files, so it has no text to stop at: use stop_token_ids")
        if self._has_encoder and params.prompt_logprobs is not None:
            raise RequestError("this model encodes its prompt and does not predict it, so it has no prompt logprobs")
        grammar = self._grammar(chat, params)
        continued = [] if self._has_encoder else tokens
        template = vocabulary.response_template if chat and not grammar else None
        prompt_end = vocabulary.decode(tokens[-_PROMPT_END_TOKENS:]) if template else ""
        skip_special = params.skip_special_tokens and not (template and vocabulary.marks_with_special_tokens)
        seed = str(secrets.randbits(63) if params.seed is None else params.seed).encode()
        answers = []
        for index in range(params.n):
            own_name = f"{name}/{index}" if params.n > 1 else name
            own_seed = int.from_bytes(digest(seed, index.to_bytes(4))[:8])
            request = Request(own_name, tokens, params, max_tokens, stop_ids, own_seed, grammar=grammar)
            reply = ForcedCalls(chat) if chat and chat.forces_call else Reply()
            if chat and template:
                reply = ParsedReply(chat, template, prompt_end)
            answers.append(Answer(index, request, Detokenizer(vocabulary.backend, continued, skip_special), reply))
        return answers

    def _prompt_tokens(self, prompt: str | Sequence[int] | Chat, params: SamplingParams) -> list[int]:
        limit = self.supervisor.max_model_len
        truncates = params.truncate_prompt_tokens is not None
        tokens = self.vocabulary.encode(prompt, params.add_special_tokens, limit=limit, keep_end=truncates)
        if (keep := params.truncate_prompt_tokens) is None:
            return tokens
        return tokens[-(max(1, limit - (params.max_tokens or 1)) if keep < 0 else keep) :]

    def _grammar(self, chat: Chat | None, params: SamplingParams) -> str | None:
        if chat and chat.forces_call:
            if params.structured_outputs:
                raise RequestError("a forced tool call has its own form: leave out the response's format")
            grammar = tool_grammar(chat)
        elif chat and chat.tools and chat.tool_choice == "auto" and not self.vocabulary.chooses_tools:
            raise RequestError(
                "this model has no known format for calling tools by its own choice: set tool_choice to required, "
                "or to a function"
            )
        elif params.structured_outputs:
            grammar = structured_grammar(params.structured_outputs)
        else:
            return None
        if self._grammars is None:
            raise RequestError("structured output needs a model with a tokenizer.json and an eos_token_id")
        refuse_if_unsafe(grammar)
        if fault := self._grammars.find_fault(grammar):
            raise RequestError(f"the grammar is not valid: {fault:.500}")
        return grammar

    def _answer_length(self, prompt_length: int, params: SamplingParams) -> int:
        limit = self.supervisor.max_model_len
        room = limit - prompt_length
        wanted = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        if not prompt_length:
            raise RequestError("the prompt is empty: it needs at least one token")
        if room < min(wanted, 1):
            raise RequestError(
                f"the prompt has {prompt_length} tokens, but a prompt and its answer may have {limit} together: "
                f"shorten it to {limit - min(max(wanted, 0), limit // 2)} or fewer"
            )
        if wanted > room:
            name = "min_tokens" if params.max_tokens is None else "max_tokens"
            raise RequestError(
                f"the prompt's {prompt_length} tokens and {name} of {wanted} exceed the limit of {limit}: "
                f"set {name} to {room} or fewer"
            )
        return room if params.max_tokens is None else params.max_tokens

    async def status(self) -> dict[str, Any]:
        model = {"model": self.model_name, "revision": self._revision, "max_model_len": self.supervisor.max_model_len}
        return model | await self.supervisor.status()

    async def events(self) -> AsyncGenerator[dict[str, Any]]:
        async with aclosing(self.supervisor.events()) as entries:
            async for entry in entries:
                for event in entry.events.events:
                    yield event_to_dict(entry, event)
