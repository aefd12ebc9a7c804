"""Which response template a model gets, and what works with a transformers that is too old to follow it."""

import json
import shutil

import pytest

from shoal import RequestError
from shoal.api.text import response_templates
from shoal.api.text.tokenizer import TokenizerFiles
from tests.api.examples import TOOLS
from tests.api.scripted import chat_response, needs_parser, save_chat_model, scripted_frontend

FORECAST = {"name": "forecast", "parameters": {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}}


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    return scripted_frontend(save_chat_model(tmp_path_factory.mktemp("qwen3_5"), "qwen3_5_text"))


@needs_parser()
def test_xml_tool_calls_get_the_types_of_their_schema(qwen3_5):
    parameters = "<parameter=city>\nÅre\n</parameter>\n<parameter=days>\n3\n</parameter>"
    script = f"<think>Hm</think>So\n<tool_call>\n<function=forecast>\n{parameters}\n</function>\n</tool_call>"
    response = chat_response(qwen3_5, script, tools=[{"type": "function", "function": FORECAST}])
    assert response == ("Hm", "So", [("forecast", '{"city": "Åre", "days": 3}')], "tool_calls")


@needs_parser()
def test_a_tokenizers_own_template_wins(qwen, tmp_path):
    own = {"start_anchor": "assistant", "fields": {"content": {"content": "text"}}}
    config = shutil.copytree(qwen, tmp_path / "model") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"response_template": own}))
    assert TokenizerFiles.read(config.parent).response_template == own


def test_without_a_parser_only_auto_tool_choice_is_refused(qwen, monkeypatch, caplog):
    monkeypatch.setattr(response_templates, "_installed_version", lambda: "5.10.1")
    frontend = scripted_frontend(qwen)
    assert "reasoning is returned as content" in caplog.text
    with pytest.raises(RequestError, match=r"5\.10\.1 is installed: install 'transformers>=5\.15'"):
        chat_response(frontend, "a", tools=TOOLS)
    for body in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert chat_response(frontend, "<think>Hm</think>Yes", **body) == ("", "<think>Hm</think>Yes", [], "stop")
    forced = chat_response(frontend, "{}", tools=TOOLS, tool_choice={"function": {"name": "time"}})
    assert forced == ("", "", [("time", "{}")], "tool_calls")
