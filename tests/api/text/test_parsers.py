"""Reasoning and a model's own tool calls. Random weights write neither, so the workers are scripted."""

import pytest

from tests.api.examples import TOOLS
from tests.api.scripted import chat_response, needs_parser

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Åre"}}\n</tool_call>'
CALLED = ("weather", '{"city": "Åre"}')

pytestmark = needs_parser()


def test_reasoning_content_and_calls_are_separated(frontend):
    text = f"<think>\nHm < 2</think>\n\nLet me see.\n{CALL}\n{CALL}"
    assert chat_response(frontend, text, tools=TOOLS) == ("Hm < 2", "Let me see.", [CALLED] * 2, "tool_calls")
    assert chat_response(frontend, text, tools=TOOLS, parallel_tool_calls=False)[2:] == ([CALLED], "tool_calls")


def test_reasoning_that_the_template_began(frontend):
    assert chat_response(frontend, "Hm</think>Yes", chat_template_kwargs={"enable_thinking": True}) == (
        "Hm",
        "Yes",
        [],
        "stop",
    )
    assert chat_response(frontend, "Hm, and", reasoning_effort="low", max_tokens=3) == ("Hm,", "", [], "length")


@pytest.mark.parametrize("body", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_tools_a_call_is_only_text(frontend, body):
    assert chat_response(frontend, CALL, **body) == ("", CALL, [], "stop")


@pytest.mark.parametrize("inside", ["{oops", "[1]", '{"arguments": {}}', '{"name": "\\ud800"}'])
def test_a_malformed_call_is_kept_as_text(frontend, inside):
    text = f"So <tool_call>{inside}</tool_call> and more"
    assert chat_response(frontend, text, tools=TOOLS) == ("", text, [], "stop")


def test_a_call_cut_short_is_reported_as_length(frontend):
    assert chat_response(frontend, CALL, tools=TOOLS, max_tokens=30) == ("", CALL[:30], [], "length")
    assert chat_response(frontend, CALL * 2, tools=TOOLS, max_tokens=100)[2:] == ([CALLED], "length")


def test_a_message_to_continue_may_hold_a_malformed_call(frontend):
    messages = [{"role": "assistant", "content": "<|im_start|>assistant\n<tool_call>oops</tool_call> and"}]
    assert chat_response(frontend, " so", messages=messages, tools=TOOLS, continue_final_message=True)[1] == " so"
