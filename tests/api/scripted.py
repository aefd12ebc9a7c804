"""A real front end whose cluster is a script, for outputs that a model with random weights never writes."""

import asyncio
import math
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import transformers
from packaging.version import Version

from shoal.api import frontend as frontend_module
from shoal.api.routes import prepare_request
from shoal.config import EngineConfig
from shoal.request import Logprob, Output
from tests.api.examples import HELLO
from tests.models import EOS, VOCABULARY, save_model

CHAT_TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role + ': ' + m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)


def needs_parser(version="5.15"):
    is_older = Version(transformers.__version__) < Version(version)
    return pytest.mark.skipif(is_older, reason=f"needs the response parser of transformers {version}")


class ScriptedCluster:
    """Stands in for both the supervisor and the request tracker. Every request generates `script`: tokens, or bytes."""

    capacity = 1
    tracer = None
    deployment = 0
    checkpoint = SimpleNamespace(commit=None)
    loras = ()
    model = SimpleNamespace(
        max_model_len=4096,
        vocab_size=VOCABULARY,
        hidden_size=96,
        eos_ids=[EOS],
        has_encoder=False,
        is_encoder_only=False,
        has_logits=True,
    )
    script = ""
    weight_version = "default"

    @property
    def state(self):
        """Its own attributes stand in for the fields of the `ClusterState`."""
        return self

    def submit(self, request, receiver):
        eos = self.model.eos_ids[0]
        tokens = [*(self.script.encode() if isinstance(self.script, str) else self.script), eos][: request.max_tokens]
        tracked, loop = SimpleNamespace(open=True), asyncio.get_running_loop()
        is_late = request.id.endswith(("/0", "/1"))  # so that a third choice begins before the first two
        send = partial(loop.call_soon, loop.call_soon) if is_late else loop.call_soon
        for offset, token in enumerate(tokens):
            reason = "stop" if token == eos else "length" if offset + 1 == len(tokens) else None
            output = Output(request.id, offset, [token], 0, [Logprob(token, -math.inf, [])], finish_reason=reason)
            output.weight_version = self.weight_version
            send(lambda output=output: tracked.open and receiver(output))
        return tracked

    def abort(self, tracked):
        tracked.open = False


def save_chat_model(folder, family):
    """A small model whose chat template has tools and reasoning, in Qwen's markup."""
    save_model(folder, family)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return folder


def scripted_frontend(folder, vocabulary=None, **settings):
    """`vocabulary` has the model's `vocab_size` and `eos_ids`, if its tokenizer is not the small models'."""
    cluster = ScriptedCluster()
    cluster.model = SimpleNamespace(**vars(cluster.model) | (vocabulary or {}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frontend_module, "Supervisor", lambda *_: cluster)
        patch.setattr(frontend_module, "RequestTracker", lambda cluster: cluster)
        return frontend_module.Frontend(ExitStack(), EngineConfig(model=str(folder), **settings))


def chat_response(frontend, script, **body):
    """(reasoning, content, tool calls, finish reason) when the model writes `script`. A stream must give the same."""

    def read(choices, key):
        parts = [choice[key] for choice in choices]
        texts = ["".join(part.get(name) or "" for part in parts) for name in ("reasoning", "content")]
        calls = [tuple(call["function"].values()) for part in parts for call in part.get("tool_calls", ())]
        return *texts, calls, choices[-1]["finish_reason"]

    async def ask(stream):
        handler = await prepare_request(frontend, "/v1/chat/completions", {"messages": HELLO, "stream": stream} | body)
        if stream:
            return read([chunk["choices"][0] async for chunk in handler.stream_chunks()], "delta")
        return read((await handler.full_response())["choices"], "message")

    frontend.supervisor.script = script
    full = asyncio.run(ask(False))
    assert full == asyncio.run(ask(True))
    return full
