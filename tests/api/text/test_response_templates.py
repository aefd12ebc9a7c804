"""The templates that a checkpoint or the settings give: for rendering chats, and for transformers' parser."""

import json
import shutil

import pytest

from shoal import ConfigError
from shoal.api.text import response_templates
from shoal.api.text.tokenizer import TokenizerFiles
from tests.api.examples import TOOLS
from tests.api.scripted import CHAT_TEMPLATE, chat_response, needs_parser, scripted_frontend

CALL_FIELD = {"open": "((", "close": "))", "content": "json", "repeats": True, "transform": {"function": "{content}"}}
FIELDS = {"thinking": {"open": "<<", "close": ">>"}, "tool_calls": CALL_FIELD, "content": {"content": "text"}}
RESPONSE_TEMPLATE = {"start_anchor": "assistant: ", "fields": FIELDS}
SCRIPT = '<<Hm>>So(({"name": "time", "arguments": {}}))'
PARSED = ("Hm", "So", [("time", "{}")], "tool_calls")
HERMES_CALL = '<tool_call>{"name": "time", "arguments": {}}</tool_call>'


@pytest.fixture
def folder(qwen, tmp_path):
    return shutil.copytree(qwen, tmp_path / "model")


@pytest.fixture
def with_own_template(folder):
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"response_template": RESPONSE_TEMPLATE}))
    return folder


@needs_parser()
def test_a_tokenizers_own_response_template_wins(with_own_template):
    frontend = scripted_frontend(with_own_template)
    assert chat_response(frontend, SCRIPT, tools=TOOLS) == PARSED
    assert chat_response(frontend, SCRIPT, tools=TOOLS, stop="Hm") == PARSED
    assert chat_response(frontend, "So ((oops)) on", tools=TOOLS) == ("", "So ((oops)) on", [], "stop")


def test_without_transformers_parser_the_derived_format_serves(with_own_template, monkeypatch):
    monkeypatch.setattr(response_templates, "_installed_version", lambda: "5.10.1")
    frontend = scripted_frontend(with_own_template)
    assert chat_response(frontend, f"<think>Hm</think>So{HERMES_CALL}", tools=TOOLS) == PARSED


@needs_parser()
def test_a_response_template_from_a_file(qwen, tmp_path):
    (file := tmp_path / "response.json").write_text(json.dumps(RESPONSE_TEMPLATE), encoding="utf-8-sig")
    assert chat_response(scripted_frontend(qwen, response_template=str(file)), SCRIPT, tools=TOOLS) == PARSED


def test_a_format_by_its_name(qwen):
    frontend = scripted_frontend(qwen, response_template="Pythonic")
    assert chat_response(frontend, "<think>Hm</think>[time()]", tools=TOOLS) == ("Hm", "", *PARSED[2:])
    assert chat_response(frontend, "[1, 2]", tools=TOOLS) == ("", "[1, 2]", [], "stop")
    assert chat_response(scripted_frontend(qwen, response_template="none"), "<think>Hm")[:2] == ("", "<think>Hm")


def test_a_chat_template_from_a_file_brings_its_own_format(with_own_template, tmp_path):
    template = CHAT_TEMPLATE.replace("<tool_call>", "<use>\n").replace("</tool_call>", "</use>")
    (file := tmp_path / "chat.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    frontend = scripted_frontend(with_own_template, chat_template=str(file))
    assert chat_response(frontend, HERMES_CALL.replace("tool_call", "use"), tools=TOOLS)[2:] == PARSED[2:]


def test_a_template_that_only_a_processor_saved(folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert chat_response(scripted_frontend(folder), HERMES_CALL, tools=TOOLS)[2:] == PARSED[2:]


@pytest.mark.parametrize(
    ("setting", "content", "message"),
    [
        ("chat_template", None, "cannot read the chat_template .*given"),
        ("chat_template", "{% if %}", "cannot read the chat_template .*Expected an expression"),
        ("chat_template", "\n", "is empty"),
        ("response_template", None, "must be one of hermes, .* or a file"),
        pytest.param("response_template", "{}", "is not a response template", marks=needs_parser()),
    ],
)
def test_a_bad_template_is_refused_at_start(qwen, tmp_path, setting, content, message):
    if content is not None:
        (tmp_path / "given").write_text(content)
    with pytest.raises(ConfigError, match=message):
        TokenizerFiles.read(qwen, **{setting: str(tmp_path / "given")})
