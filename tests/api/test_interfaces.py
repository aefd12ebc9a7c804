"""Tools and reasoning are alike over HTTP and gRPC, in Python and in a batch file. The workers are scripted."""

import asyncio
import json

import pytest

from shoal import Chat, Client, Engine, SamplingParams
from shoal.api import engine as engine_module
from shoal.api.server.admission import Admission
from shoal.api.server.grpc_server import GrpcServer
from shoal.batch import frontend_engine
from shoal.cli import batch as batch_command
from shoal.config import ServerConfig
from tests.api.examples import HELLO, TOOLS
from tests.api.scripted import chat_response, scripted_frontend

SCRIPT = 'Hm</think>So.<tool_call>{"name": "weather", "arguments": {"city": "Åre"}}</tool_call>'
EXPECTED = ("Hm", "So.", [("weather", '{"city": "Åre"}')], "tool_calls")
OLD_CALL = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Os'}}
MESSAGES = [
    *HELLO,
    {"role": "assistant", "content": None, "reasoning": "Ask.", "tool_calls": [OLD_CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Unreadable."},
    {"role": "developer", "content": "Try again."},
]
CHOICES = ["auto", TOOLS[0], {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}}]


@pytest.fixture
def recording(qwen):
    """A scripted front end, whose `requests` are the (prompt, grammar) of those that reached its cluster."""
    frontend = scripted_frontend(qwen)
    cluster, submit, frontend.requests = frontend.supervisor, frontend.supervisor.submit, []
    cluster.script, cluster.model.weights, frontend.run = SCRIPT, b"a" * 32, lambda: asyncio.Event().wait()

    def record(request, receiver):
        frontend.requests.append((request.prompt, request.grammar))
        return submit(request, receiver)

    cluster.submit = record
    return frontend


def summary(completion):
    calls = [(call.name, call.arguments) for call in completion.tool_calls]
    return completion.reasoning, completion.text, calls, completion.finish_reason


async def over_grpc(frontend, chat):
    server = GrpcServer(frontend, config := ServerConfig(), Admission(frontend, config), "127.0.0.1:0")
    await server.start()
    try:
        with Client(f"127.0.0.1:{server.port}") as client:
            return await client.agenerate(chat, SamplingParams())
    finally:
        await server.stop(0)


def in_batch(folder, body):
    source, target = folder / "in.jsonl", folder / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}))
    batch_command.batch.main(["model", "-i", str(source), "-o", str(target)], standalone_mode=False)
    [choice] = json.loads(target.read_text())["response"]["body"]["choices"]
    calls = [tuple(call["function"].values()) for call in choice["message"]["tool_calls"]]
    return choice["message"]["reasoning"], choice["message"]["content"], calls, choice["finish_reason"]


@pytest.mark.parametrize("tool_choice", CHOICES)
def test_every_interface_sends_the_same_request_and_parses_its_answer_alike(
    recording, monkeypatch, tmp_path, tool_choice
):
    for module in (engine_module, frontend_engine):
        monkeypatch.setattr(module, "Frontend", lambda *_: recording)
    body = {"messages": MESSAGES, "tools": TOOLS, "tool_choice": tool_choice, "reasoning_effort": "low"}
    assert chat_response(recording, SCRIPT, **body) == EXPECTED
    assert summary(asyncio.run(over_grpc(recording, Chat(**body)))) == EXPECTED
    with Engine("model") as engine:
        assert summary(engine.generate(Chat(**body))) == EXPECTED
    assert in_batch(tmp_path, body) == EXPECTED
    assert recording.requests == recording.requests[:1] * 5
