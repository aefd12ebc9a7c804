"""Reasoning and a model's own tool calls. Random weights write neither, so a script stands in for the workers."""

import asyncio
import json
import math
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest

from shoal import GenerationError
from shoal.api import frontend as frontend_module
from shoal.api.openai import CALLS, prepare_call
from shoal.api.server import http_server
from shoal.api.server.admission import Admission
from shoal.config import EngineConfig, ServerConfig
from shoal.request import Logprob, Output
from tests.api.test_chat import HELLO, TOOLS
from tests.models import EOS, VOCABULARY, save_model

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role + ': ' + m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}"
)
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Åre"}}\n</tool_call>'


class Script:
    max_model_len = 4096
    capacity = 1
    fleet = SimpleNamespace(model=SimpleNamespace(vocabulary=VOCABULARY, eos_ids=[EOS], has_encoder=False))

    def submit(self, request, receiver):
        tokens = [*self.text.encode(), EOS][: request.max_tokens]
        flight, loop = SimpleNamespace(open=True), asyncio.get_running_loop()
        is_late = request.id.endswith(("/0", "/1"))
        send = partial(loop.call_soon, loop.call_soon) if is_late else loop.call_soon
        for offset, token in enumerate(tokens):
            reason = "stop" if token == EOS else "length" if offset + 1 == len(tokens) else None
            output = Output(request.id, offset, [token], 0, [Logprob(token, -math.inf, [])], finish_reason=reason)
            send(lambda output=output: flight.open and receiver(output))
        return flight

    def abort(self, flight):
        flight.open = False


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    save_model(folder, "qwen3")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frontend_module, "Supervisor", lambda *_, **__: Script())
        return frontend_module.Frontend(ExitStack(), EngineConfig(model=str(folder)))


def reply(frontend, text, **body):
    """(reasoning, content, calls, finish reason), which a stream must agree with."""

    def read(choices, key):
        parts = [choice[key] for choice in choices]
        texts = ["".join(part.get(name) or "" for part in parts) for name in ("reasoning", "content")]
        calls = [tuple(call["function"].values()) for part in parts for call in part.get("tool_calls", ())]
        return *texts, calls, choices[-1]["finish_reason"]

    async def ask(stream):
        call = await prepare_call(frontend, "/v1/chat/completions", {"messages": HELLO, "stream": stream} | body)
        if stream:
            return read([chunk["choices"][0] async for chunk in call.chunks()], "delta")
        return read((await call.whole())["choices"], "message")

    frontend.supervisor.text = text
    whole = asyncio.run(ask(False))
    assert whole == asyncio.run(ask(True))
    return whole


CALLED = ("weather", '{"city": "Åre"}')


def test_reasoning_content_and_calls_are_parted(frontend):
    text = f"<think>\nHm < 2</think>\n\nLet me see.\n{CALL}\n{CALL}"
    assert reply(frontend, text, tools=TOOLS) == ("Hm < 2", "Let me see.", [CALLED] * 2, "tool_calls")
    assert reply(frontend, text, tools=TOOLS, parallel_tool_calls=False)[2:] == ([CALLED], "tool_calls")


def test_reasoning_that_the_template_began(frontend):
    assert reply(frontend, "Hm</think>Yes", chat_template_kwargs={"enable_thinking": True}) == ("Hm", "Yes", [], "stop")
    assert reply(frontend, "Hm, and", reasoning_effort="low", max_tokens=3) == ("Hm,", "", [], "length")


@pytest.mark.parametrize("body", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_tools_a_call_is_only_text(frontend, body):
    assert reply(frontend, CALL, **body) == ("", CALL, [], "stop")


@pytest.mark.parametrize("inside", ["{oops", "[1]", '{"arguments": {}}', '{"name": "\\ud800"}'])
def test_a_malformed_call_is_kept_as_text(frontend, inside):
    text = f"So <tool_call>{inside}</tool_call> and more"
    assert reply(frontend, text, tools=TOOLS) == ("", text, [], "stop")


def test_a_call_cut_short_is_reported_as_length(frontend):
    assert reply(frontend, CALL, tools=TOOLS, max_tokens=30) == ("", CALL[:30], [], "length")
    assert reply(frontend, CALL * 2, tools=TOOLS, max_tokens=100)[2:] == ([CALLED], "length")


def test_a_second_turn_gives_the_template_text_and_objects(frontend):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [{"role": "developer", "content": "Hi"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    tokens = asyncio.run(frontend.tokenize(messages))
    assert "system: Hiassistant: Oslo" in frontend.vocabulary.decode(tokens)


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/completions", {"prompt": "a", "logprobs": 0}),
        ("/v1/chat/completions", {"messages": HELLO, "logprobs": True}),
    ],
)
def test_a_logprob_of_minus_infinity_is_valid_json(frontend, url, body):
    async def ask():
        return await (await prepare_call(frontend, url, body)).whole()

    frontend.supervisor.text = "a"
    assert "-9999.0" in json.dumps(asyncio.run(ask()), allow_nan=False)


def test_a_fault_in_reading_one_answer_fails_only_that(frontend, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(GenerationError, match="ZeroDivisionError"):
        patch.setattr("shoal.api.text.detokenizer.Detokenizer.flush", lambda _: 1 / 0)
        reply(frontend, "a")
    assert reply(frontend, "a")[1] == "a"


def test_the_event_loop_goes_on_while_a_long_prompt_is_tokenised(frontend):
    async def count_turns():
        tokenising, turns = asyncio.create_task(frontend.tokenize("a " * 500_000)), 0
        while not tokenising.done():
            turns += 1
            await asyncio.sleep(0)
        return turns, len(tokenising.result())

    turns, tokens = asyncio.run(count_turns())
    assert turns > 1000 and tokens == 1_000_001


def test_a_message_to_continue_may_hold_a_malformed_call(frontend):
    messages = [{"role": "assistant", "content": "<|im_start|>assistant\n<tool_call>oops</tool_call> and"}]
    assert reply(frontend, " so", messages=messages, tools=TOOLS, continue_final_message=True)[1] == " so"


def test_a_client_that_never_reads_loses_its_place(frontend):
    admission, sent = Admission(frontend, ServerConfig(reader_timeout=0.1)), []

    async def send(message):
        sent.append(admission.idle.is_set())
        if len(sent) > 1:
            await asyncio.Future()

    frontend.supervisor.text = "abc"
    asyncio.run(
        http_server._answer(admission, CALLS["/v1/completions"](frontend, {"prompt": "a", "stream": True}), send)
    )
    assert sent == [False, False] and admission.idle.is_set()


def test_choices_appear_in_order_even_if_a_later_one_begins_first(frontend):
    async def ask():
        call = await prepare_call(frontend, "/v1/chat/completions", {"messages": HELLO, "stream": True, "n": 3})
        return [chunk["choices"][0] async for chunk in call.chunks()]

    frontend.supervisor.text = "a"
    choices = asyncio.run(ask())
    assert [(choice["index"], choice["delta"]["content"]) for choice in choices[:3]] == [(0, ""), (1, ""), (2, "a")]
    assert [choice["index"] for choice in choices if "role" in choice["delta"]] == [0, 1, 2]
