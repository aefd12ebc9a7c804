"""The front end: the request path that Python, HTTP, gRPC and batch jobs share."""

import asyncio
import logging
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

from shoal.api.chat import Chat
from shoal.api.embedding.inputs import validate_num_inputs
from shoal.api.embedding.job import EmbeddingJob
from shoal.api.kv_events import event_to_dict
from shoal.api.monitoring.metrics import Metrics
from shoal.api.monitoring.shared_metrics import SharedMetrics
from shoal.api.request_stream import RequestStream
from shoal.api.results import EmbeddingInput, Prompt, normalise_prompt
from shoal.api.sampling_defaults import resolve_sampling
from shoal.api.served_model import ModelFiles, ServedModel
from shoal.api.text.tokenizer import NO_TOKENIZER, ModelTokenizer
from shoal.cluster.remote.client import SupervisorClient
from shoal.cluster.remote.training import RemoteTraining
from shoal.cluster.supervision.request_tracker import RequestTracker
from shoal.cluster.supervision.rolling_upgrade import RollRequest, rolled_checkpoint, rolled_config
from shoal.cluster.supervision.supervisor import Supervisor
from shoal.cluster.supervision.tracker_protocols import Tracker
from shoal.cluster.training.control import TrainingControl
from shoal.config import EngineConfig
from shoal.errors import ConfigError, EngineError, RequestError, ShoalError, UnknownModelError
from shoal.request import PoolingParams, Request, SamplingParams
from shoal.tracing import start_tracer
from shoal.training import UpdateParams
from shoal.worker.loading.checkpoint import Checkpoint

T = TypeVar("T")
Params = TypeVar("Params", SamplingParams, PoolingParams)

_log = logging.getLogger("shoal")
# Input lengths, in characters, bytes or tokens. See `Frontend.process_input`.
_MAX_INLINE_LENGTH = 4096
_MAX_CONCURRENT_LENGTH = 200_000
_MAX_INLINE_TOKEN_IDS = 32_768  # they need only a check, which takes about a millisecond for so many


def _input_length(prompt: object) -> int:
    if isinstance(prompt, Chat):
        return sum(len(message["content"]) + 1 for message in prompt.messages)
    return len(prompt) if isinstance(prompt, Sized) else 0


class Frontend:
    """Turns prompts into requests for a cluster, and its outputs into text.

    Given a config, the constructor starts the cluster, blocks until the workers are ready, and registers their shutdown
    with `cleanup`. Given a client, it uses a supervisor in another process. After that, use the front end only from the
    event loop that awaits `run`.
    """

    def __init__(self, cleanup: ExitStack, cluster: EngineConfig | SupervisorClient) -> None:
        self.supervisor: Supervisor | SupervisorClient
        self._tracker: Tracker
        self._training: TrainingControl | RemoteTraining | None = None
        # The client, if other front ends may share the cluster.
        self.shared = cluster if isinstance(cluster, SupervisorClient) else None
        if isinstance(cluster, SupervisorClient):
            state = cluster.state
            self.tracer = start_tracer(cleanup, state.config)
            files = ModelFiles(state.config, state.checkpoint)
            self.supervisor, self._tracker = cluster, cluster.tracker
            if files.config.enable_weight_updates:
                self._training = RemoteTraining(cluster)
        else:
            files = ModelFiles(cluster, Checkpoint.from_config(cluster))
            self.supervisor = supervisor = Supervisor(cleanup, cluster, files.checkpoint, files.tokenizer)
            self._tracker = tracker = RequestTracker(supervisor)
            if cluster.enable_weight_updates:
                self._training = supervisor.training_control(cleanup, tracker)
            state, self.tracer = supervisor.state, supervisor.tracer
        self.model_names = files.config.model_names
        self.model_name = self.model_names[0]
        self.metrics = Metrics(self.model_name)
        self.shared_metrics = SharedMetrics(self.metrics, self.shared) if self.shared else None
        self._model, self._deployment = ServedModel(files, state.model), state.deployment
        cleanup.callback(lambda: self._model.close())
        self._reloading = asyncio.Lock()
        self._long_input_thread = ThreadPoolExecutor(1, "shoal-long-input")
        cleanup.callback(self._long_input_thread.shutdown, wait=False, cancel_futures=True)

    @property
    def tokenizer(self) -> ModelTokenizer:
        return self._model.tokenizer

    @property
    def max_model_len(self) -> int:
        return self.supervisor.state.model.max_model_len

    async def _current_model(self) -> ServedModel:
        """The served model, which is read again for the first request after a rolling upgrade."""
        if self.supervisor.state.deployment != self._deployment:
            await asyncio.shield(self._reload_model())
        return self._model

    async def _reload_model(self) -> None:
        async with self._reloading:
            if (state := self.supervisor.state).deployment == self._deployment:
                return
            old = self._model
            try:
                self._model = await asyncio.to_thread(
                    lambda: ServedModel(ModelFiles(state.config, state.checkpoint, old.files), state.model, old)
                )
            except (ShoalError, OSError) as error:  # the vocabulary is the same, so the old files still serve
                _log.error("This front end keeps the old model's templates and limits: %s", error)
            self._deployment = state.deployment

    async def roll(self, changes: Mapping[str, Any], version: str | None = None, drain_first: bool = False) -> None:
        """Roll the workers to the current settings with these changes, and return when that has ended."""
        served, current = (await self._current_model()).files, self.supervisor.state
        version = UpdateParams(version=version).version

        def check() -> RollRequest:
            config = rolled_config(current.config, changes)
            checkpoint = rolled_checkpoint(current.checkpoint, config, changes)
            ModelFiles(config, checkpoint, served).require_same_inputs(served)
            return RollRequest(current.deployment, config, checkpoint, version, drain_first)

        try:
            request = await asyncio.to_thread(check)
        except (ConfigError, OSError) as error:
            raise RequestError(f"cannot roll: {error}") from None
        await self.supervisor.roll(request)

    @property
    def failure(self) -> str | None:
        """Why the engine can serve no more requests, or None while it can."""
        return self._tracker.failure

    @property
    def has_training(self) -> bool:
        return self._training is not None

    @property
    def training(self) -> TrainingControl | RemoteTraining:
        """Weight updates, pausing and sleep. Raises RequestError if they are off."""
        if self._training is None:
            raise RequestError("weight updates, pausing and sleep are off: start with --enable-weight-updates")
        if self.failure:
            raise EngineError(self.failure)
        return self._training

    @property
    def weight_version(self) -> str:
        return self._tracker.weight_version

    @property
    def why_not_serving(self) -> str | None:
        """Why requests are refused until a trainer acts, or None if they are accepted."""
        return self._training.why_not_serving if self._training else None

    def _require_serving(self) -> None:
        if reason := self.why_not_serving:
            raise EngineError(reason)

    @property
    def lora_names(self) -> list[str]:
        return [lora.name for lora in self.supervisor.state.loras]

    def find_lora(self, model: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the base model. Raises UnknownModelError."""
        if not model or model in self.model_names:
            return None
        if model not in (names := self.lora_names):
            known = " or ".join(map(repr, self.model_names)) + (" or one of its adapters" if names else "")
            raise UnknownModelError(f"the model here is {known}, not {model!r:.200}")
        return model

    def with_model(self, params: Params, model: str | None) -> Params:
        """The parameters of a request that names this model. Their own `model` is set only for an adapter."""
        return params if params.model == (name := self.find_lora(model)) else replace(params, model=name)

    async def run(self) -> None:
        """Supervise the workers, and carry requests to them and outputs back, until cancelled."""
        if isinstance(self.supervisor, SupervisorClient):
            return await self.supervisor.run()
        tracker = cast("RequestTracker", self._tracker)
        async with asyncio.TaskGroup() as group:
            group.create_task(self.supervisor.run(tracker))
            await tracker.run()

    async def process_input(self, length: int, process: Callable[[], T], *, is_slow: bool = False) -> T:
        """Call `process`, which parses or tokenises an input of this length, without holding up the open streams.

        Short input is processed in the event loop, unless `is_slow`, and other input in a thread pool. Very long
        inputs queue for a single thread, so that they neither fill the pool nor all take their memory at once.
        """
        if length <= _MAX_INLINE_LENGTH and not is_slow:
            return process()
        executor = self._long_input_thread if length > _MAX_CONCURRENT_LENGTH else None
        return await asyncio.get_running_loop().run_in_executor(executor, process)

    async def tokenize(self, prompt: Prompt, add_special_tokens: bool | None = None) -> list[int]:
        prompt, model = normalise_prompt(prompt), await self._current_model()
        encode = partial(model.tokenizer.encode, prompt, add_special_tokens, limit=self.max_model_len)
        return await self.process_input(_input_length(prompt), encode, is_slow=isinstance(prompt, Chat))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        if self.tokenizer.backend is None:
            raise RequestError(f"{NO_TOKENIZER}, so there is no text")
        await self.process_input(len(tokens), partial(self.tokenizer.validate_ids, "tokens", tokens))
        return await self.process_input(len(tokens), partial(self.tokenizer.decode, tokens))

    async def prepare(
        self, prompt: Prompt, params: SamplingParams, request_id: str | None = None, *, clamp_max_tokens: bool = False
    ) -> RequestStream:
        """Tokenise and validate a request, without submitting it. An invalid one raises RequestError here.

        With `clamp_max_tokens`, a `max_tokens` that exceeds the context length is lowered, and not refused.
        """
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not a {type(params).__name__}")
        if not self.supervisor.state.model.has_logits:
            raise RequestError("this is an embedding model, which cannot generate: use /v1/embeddings, or embed")
        self._require_serving()
        model = await self._current_model()
        prompt, params = normalise_prompt(prompt), resolve_sampling(params, model.files.sampling_defaults)
        params, request_id = self.with_model(params, params.model), request_id or uuid.uuid4().hex
        process = partial(model.inputs.process, prompt, params, request_id, clamp_max_tokens=clamp_max_tokens)
        if isinstance(prompt, list) and len(prompt) <= _MAX_INLINE_TOKEN_IDS:
            processed = process()
        else:
            processed = await self.process_input(_input_length(prompt), process, is_slow=isinstance(prompt, Chat))
        choices = await model.inputs.add_grammar(processed)
        span = self.tracer.start_request(request_id, [each.request for each in choices]) if self.tracer else None
        return RequestStream(self._tracker, self.metrics, choices, span)

    async def prepare_embedding(
        self, inputs: Sequence[EmbeddingInput], params: PoolingParams, request_id: str | None = None
    ) -> EmbeddingJob:
        """Tokenise and validate an embedding request, as `prepare` does a request to generate."""
        if (processor := (await self._current_model()).embedding_inputs) is None:
            raise RequestError("an encoder-decoder model gives no embeddings")
        if (params.dimensions or 0) > (size := self.supervisor.state.model.hidden_size):
            raise RequestError(f"dimensions is {params.dimensions}, but this model's embeddings have {size}")
        self._require_serving()
        params = self.with_model(params, params.model)
        validate_num_inputs(len(inputs))
        request_id, requests, length = request_id or uuid.uuid4().hex, list[Request](), 0
        for end, each in enumerate(inputs, 1):  # in parts, so that it can be cancelled and others take their turns
            if (length := length + _input_length(each) + 1) > _MAX_CONCURRENT_LENGTH or end == len(inputs):
                start = len(requests)
                process = partial(processor.process, inputs[start:end], params, request_id, start)
                requests += await self.process_input(length, process)
                length = 0
        span = self.tracer.start_request(request_id, requests) if self.tracer else None
        return EmbeddingJob(self._tracker, self.metrics, requests, processor.config, params, span)

    async def status(self) -> dict[str, Any]:
        """The public status, which is the same on every interface."""
        model: dict[str, Any] = {
            "model": self.model_name,
            "revision": self.supervisor.state.checkpoint.commit,
            "max_model_len": self.max_model_len,
        }
        model["weight_version"] = self.weight_version
        model["loras"] = self.lora_names
        model["paused"] = bool(self._training and self._training.is_paused)
        model["sleeping"] = list(self._training.sleeping if self._training else ())
        return model | await self.supervisor.status() | self._tracker.stats()

    async def events(self) -> AsyncGenerator[dict[str, Any]]:
        """Every worker's KV events in their public form, without end."""
        async with aclosing(self.supervisor.events()) as batches:
            async for gathered in batches:
                for event in gathered.events.events:
                    yield event_to_dict(gathered, event)
