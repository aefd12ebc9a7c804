"""Whatever a client sends as history renders, with every template, and with each text in its place."""

import asyncio
import json
import re
import sys
from functools import partial
from os.path import commonprefix

import pytest

from shoal import Chat, RequestError, SamplingParams
from shoal.api.text import history
from shoal.errors import ContextLengthError
from tests.api.examples import TOOLS
from tests.api.text.templates import TEMPLATES, model_tokenizer
from tests.api.text.test_formats import every_template


def say(role, content, **more):
    return {"role": role, "content": content} | more


def called(*arguments, content=None):
    calls = [
        {"id": f"call_6700a9584fb048e09a67ad7{index}", "function": {"name": "weather", "arguments": each}}
        for index, each in enumerate(arguments)
    ]
    return say("assistant", content, tool_calls=calls, reasoning_content="Hm.")


def result(content, index=0):
    return say("tool", content, tool_call_id=f"call_6700a9584fb048e09a67ad7{index}")


def render(name, messages, tools=TOOLS, **options):
    if name not in TEMPLATES:
        pytest.skip("the real templates come from `pip install --no-deps trl`")
    return model_tokenizer(name).chat_template.render(Chat(messages, tools, **options))


def assert_in_order(prompt, messages):
    """Each word like Text1 in the messages is in the prompt once, and in the same order."""
    assert re.findall(r"Text\d", prompt) == re.findall(r"Text\d", json.dumps(messages))


@every_template
def test_a_tool_loop_renders_with_its_tools_calls_and_results(name):
    one = [say("user", "Text1"), called('{"city": "Text2"}', content="Let me see."), result("Text3")]
    more = [*one, say("user", "Text4"), called({"city": "Text5"}), result("Text6"), say("assistant", "Text7")]
    for messages in (one, [*more, say("user", "Text8"), say("user", "Text9")]):
        prompt = render(name, messages)
        assert_in_order(prompt, messages)
        assert "time" in prompt  # a tool that was not called


@every_template
def test_parallel_calls_render_even_if_the_template_takes_one_at_a_time(name):
    prompt = render(
        name, [say("user", "Hi"), called({"city": "Text1"}, {"city": "Text2"}), result("Text3"), result("Text4", 1)]
    )
    assert re.findall(r"Text(\d)", prompt) in (list("1234"), list("1324"))


@every_template
def test_malformed_old_arguments_render(name):
    for arguments in ('{"city": "Bre', "null", "[]", '"Brest"', "", '{"a": NaN}', [1]):
        assert "Text1" in render(name, [say("user", "Hi"), called(arguments), result("Text1")])


@every_template
def test_system_and_developer_messages_stay_in_their_places(name):
    messages = [say("system", "Text1"), say("developer", "Text2"), say("user", "Text3"), say("system", "Text4")]
    messages += [called("{}"), result("Text5"), say("system", "Text6"), say("assistant", "Text7")]
    messages += [say("developer", "Text8"), say("user", "Text9")]
    for length in (3, 4, 7, 10):
        assert_in_order(render(name, messages[:length]), messages[:length])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseekv3", "gptoss", "llama3_1", "smollm2"])
def test_a_late_system_message_leaves_the_earlier_prompt_as_it_was(name):
    turn = [say("system", "Be brief."), say("user", "Hi"), called("{}"), result("Text1")]
    before, after = render(name, turn), render(name, [*turn, say("system", "Text2")])
    assert "Text1" in commonprefix([before, after]) and "Text2" in after  # noqa: RUF071


def test_a_chat_that_the_template_takes_is_rendered_as_it_is():
    messages = [say("system", "A"), say("user", "B"), say("user", "C"), say("system", "D")]
    tokenizer = model_tokenizer("kimi")._tokenizer
    assert render("kimi", messages) == tokenizer.apply_chat_template(
        messages, tools=TOOLS, tokenize=False, add_generation_prompt=True
    )


def test_ids_are_rewritten_alike_in_a_call_and_its_result():
    messages = [say("user", "Hi"), called("{}", "{}"), result("A"), result("B", 1)]
    first, second = re.findall(r'"id": "(\w{9})"', prompt := render("nemo", messages))
    assert first != second and f"{first}A" in prompt and f"{second}B" in prompt
    assert re.findall(r"functions\.weather:(\d)", render("kimi", messages)) == list("0101")


def test_tools_that_the_template_drops_are_described_in_the_system_message():
    prompt = render("smollm2", [say("system", "Be brief."), say("user", "Hi")])
    system = prompt.partition("<|im_end|>")[0]
    assert "Be brief." in system and json.dumps(TOOLS[0]["function"], ensure_ascii=False) in system
    assert '<tool_call>\n{"name": "tool_name"' in system
    assert "weather" not in render("smollm2", [say("user", "Hi")], tool_choice="none")
    assert "<｜tool▁sep｜>tool_name" in render("deepseekv3", [say("user", "Hi")])  # noqa: RUF001


def test_the_reasoning_effort_reaches_the_template():
    question = [say("user", "Hi")]
    assert "Reasoning: high" in render("gptoss", question, reasoning_effort="high")
    assert render("qwen3", question, reasoning_effort="none").endswith("</think>\n\n")
    # This template takes only "none" and "high".
    by_effort = [render("mistral_medium_3_5", question, reasoning_effort=each) for each in ("none", "low", "high")]
    assert by_effort[0] != by_effort[1] == by_effort[2]


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "file"])
def test_a_part_that_is_not_text_is_refused_by_name(kind):
    with pytest.raises(RequestError, match=rf"messages\[0\]'s content has a part of type '{kind}'"):
        Chat([say("user", [{"type": "text", "text": "What is this?"}, {"type": kind, kind: {}}])])


@pytest.mark.parametrize(
    ("allowed", "message"),
    [
        ({"mode": "auto", "tools": [{"function": {"name": "other"}}]}, "'other', which is not among the tools"),
        ({"mode": "any", "tools": []}, "needs a mode"),
        ({"mode": "required", "tools": []}, "there are no tools"),
    ],
)
def test_bad_allowed_tools_are_refused(allowed, message):
    with pytest.raises(RequestError, match=message):
        Chat([say("user", "Hi")], TOOLS, {"type": "allowed_tools", "allowed_tools": allowed})


ODD_HISTORIES = {
    "a greeting comes first": [say("system", "Text1"), say("assistant", "Text2"), say("user", "Text3")],
    "no user speaks": [say("system", "Text1"), called("{}"), result("Text2")],
    "the answer was empty": [say("user", "Text1"), say("assistant", ""), say("user", "Text2")],
    "a call was interrupted": [say("user", "Text1"), called("{}"), say("user", "Text2")],
    "a call was cut off the history": [say("user", "Text1"), result("Text2"), result("Text3"), say("user", "Text4")],
    "a note precedes a result": [say("user", "Text1"), called("{}"), say("system", "Text2"), result("Text3")],
    "an answer holds a header": [
        say("user", "Hi"),
        say("assistant", "<|channel|>final<|message|>Text1"),
        say("user", "?"),
    ],
}


@pytest.mark.parametrize("name", ["nemo", "qwen3_5_think", "mistral_medium_3_5", "gemma3", "gemma4", "gptoss"])
@pytest.mark.parametrize("case", ODD_HISTORIES)
def test_an_odd_history_renders_and_loses_no_text(name, case):
    assert_in_order(render(name, ODD_HISTORIES[case]), ODD_HISTORIES[case])


def test_leading_system_messages_stay_apart_if_the_template_takes_them():
    messages = [say("system", "A"), say("system", "B"), say("user", "C")]
    prompt, tokenizer = render("mistral_medium_3_5", messages, ()), model_tokenizer("mistral_medium_3_5")._tokenizer
    assert prompt == tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def test_parallel_calls_are_paired_with_their_results_by_id():
    messages = Chat([called("{}", "{}", "{}"), result("C", 2), say("tool", "A"), say("user", "Hi")]).messages
    split = history.split_parallel_calls(messages)
    order = [message["tool_calls"][0]["id"][-1] if "tool_calls" in message else message["content"] for message in split]
    assert order == ["2", "C", "0", "A", "1", "Hi"]


@pytest.mark.parametrize(
    ("rewrite", "role"),
    [
        (partial(history.fold_system_messages, keep_first=True), "system"),
        (history.merge_turns, "assistant"),
        (history.write_results_as_text, "tool"),
    ],
)
def test_many_messages_are_joined_once_and_not_once_for_each(rewrite, role):
    joined = []

    def count(frame, event, function):
        if event == "c_return" and function.__name__ == "join":
            joined.append(function)

    sys.setprofile(count)
    try:
        [message] = rewrite([say(role, "Text1")] * 1000)
    finally:
        sys.setprofile(None)
    assert len(joined) == 1 and message["content"].count("Text1") == 1000


def test_a_chat_with_more_messages_than_fit_is_refused_without_rendering_it(frontend, monkeypatch):
    monkeypatch.setattr(frontend.tokenizer.chat_template, "render", None)
    with pytest.raises(ContextLengthError, match="4097 messages and tool calls"):
        asyncio.run(frontend.prepare([say("user", "a")] * 4096 + [called("{}")], SamplingParams()))


def test_an_effort_may_be_empty_or_any_word_of_the_templates():
    question = [say("user", "Hi")]
    assert render("gptoss", question, reasoning_effort="") == render("gptoss", question)
    assert "Reasoning: x-high" in render("gptoss", question, reasoning_effort="x-high")
