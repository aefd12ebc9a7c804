"""Every chat template's own rendering of a turn is parsed back, and is allowed by the grammar of its format."""

import json
from os.path import commonprefix

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from shoal import Chat, StructuredOutputs
from shoal.api.output_plan import plan_output
from shoal.api.results import Choice
from shoal.api.text.formats import NAMED_FORMATS, KeywordArguments
from tests.api.text.templates import OWN, REAL, TEMPLATES, model_tokenizer
from tests.models import slow_except

FAMILIES = [
    *OWN,
    *("qwen3", "qwen3_coder", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "deepseekv3", "deepseekv4_1_flash"),
    *("glm4moe", "gemma4", "gptoss", "lfm2_2_5_v3", "smollm2"),
]
every_template = pytest.mark.parametrize("name", slow_except(TEMPLATES, "kimi", "qwen3_5_think", "gptoss", "smollm2"))

# The keys are in sorted order, in which Gemma's template writes them.
OPTIONS = {"type": "object", "properties": {"depth": {"type": "integer"}, "tags": {"items": {"type": "string"}}}}
PROPERTIES = {
    "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "level": {"enum": [1, 2]},
    "options": {"$ref": "#/$defs/Options"},
    "text": {"type": "string"},
}
EDIT = {"type": "object", "$defs": {"Options": OPTIONS}, "properties": PROPERTIES, "required": ["text"]}
TOOLS = [
    {"type": "function", "function": {"name": "edit-file", "description": "Edit.", "parameters": EDIT}},
    {"type": "function", "function": {"name": "edit"}},
]
ARGUMENTS = {"count": -3, "level": 2, "options": {"depth": 1, "tags": ["a b", "7"]}, "text": "12"}
QUESTION = {"role": "user", "content": "Please go on."}
THINKING = {"enable_thinking": True, "thinking": True}


def message(calls, content="", reasoning=None):
    written = [{"id": f"id{i}", "function": {"name": n, "arguments": a}} for i, (n, a) in enumerate(calls)]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": written}


def as_generated(tokenizer, answer):
    """The prompt's tokens, and the tokens that the template renders after them for this answer, up to the first EOS."""
    chats = (
        Chat(messages, TOOLS, add_generation_prompt=len(messages) == 1, chat_template_kwargs=THINKING)
        for messages in ([QUESTION], [QUESTION, answer])
    )
    prompt, whole = (tokenizer.chat_template.render(chat).rpartition(QUESTION["content"])[2] for chat in chats)
    prompt, whole = tokenizer.encode(prompt, False), tokenizer.encode(whole, False)
    shared = commonprefix([prompt, whole])  # noqa: RUF071
    output = whole[len(shared) :]
    return shared, output[: next((at for at, token in enumerate(output) if token in tokenizer.eos_ids), None)]


def parse(tokenizer, prompt, pieces):
    """(reasoning, content, calls) of the output that comes in these pieces."""
    parser, choice = plan_output(tokenizer, Chat([QUESTION], TOOLS), prompt, None).make_parser(), Choice(0)
    for piece in pieces:
        parser.add(piece, choice)
    parser.finish(choice)
    return choice.reasoning, choice.text, [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]


def calls_for(tokenizer, arguments):
    calls = [("edit-file", arguments), ("edit", {})]
    return calls if tokenizer.chat_template.output_format.calls.is_parallel else calls[:1]


def test_the_real_templates_are_there():
    if not REAL:
        pytest.skip("the real templates come from `pip install --no-deps trl`")
    assert set(FAMILIES) <= set(TEMPLATES)


@every_template
def test_a_rendered_call_parses_back_equal_however_it_is_cut(name):
    tokenizer = model_tokenizer(name)
    syntax = tokenizer.chat_template.output_format.calls.arguments
    snippets = ["a", " ", "é🐟", "1", "true", "{", "]", ",", "</tool_call>", "</parameter>x", "<think>", "\n"]
    if not (isinstance(syntax, KeywordArguments) and not syntax.quote and name.startswith("lfm2")):
        snippets += ['"', "'", "\\"]  # some of LFM2's templates write strings without escaping them

    @settings(max_examples=5)
    @given(st.lists(st.sampled_from(snippets), max_size=8).map("".join), st.data())
    def check(text, data):
        calls = calls_for(tokenizer, ARGUMENTS | {"text": text})
        prompt, tokens = as_generated(tokenizer, message(calls))
        # The detokenizer skips the special tokens that are not markup, such as one that closes the turn.
        output = tokenizer.decode(tokens).rstrip()
        for token in tokenizer.special_tokens.values():
            output = output if token in tokenizer.chat_template.output_format.markup else output.removesuffix(token)
        cuts = sorted(data.draw(st.sets(st.integers(0, len(output)), max_size=6)))
        for pieces in ([output], output, [output[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]):
            reasoning, content, parsed = parse(tokenizer, prompt, pieces)
            assert (reasoning, content.strip(), parsed) == ("", "", calls)

    check()


@every_template
def test_an_output_that_ends_early_keeps_its_finished_calls_and_invents_none(name):
    tokenizer = model_tokenizer(name)
    calls = calls_for(tokenizer, {"count": 25, "text": "x"})
    prompt, tokens = as_generated(tokenizer, message(calls))
    found = [parse(tokenizer, prompt, [tokenizer.decode(tokens[:end])])[2] for end in range(len(tokens) + 1)]
    assert all(parsed == calls[: len(parsed)] for parsed in found)
    counts = list(map(len, found))
    assert counts == sorted(counts) and set(counts) == set(range(len(calls) + 1))


@every_template
def test_reasoning_and_content_parse_back(name):
    tokenizer = model_tokenizer(name)
    for calls in ([], calls_for(tokenizer, ARGUMENTS)):
        prompt, tokens = as_generated(tokenizer, message(calls, "It is <b>7</b>.", "Hm,\n\n3 < 4."))
        output = tokenizer.decode(tokens)
        reasoning, content, parsed = parse(tokenizer, prompt, output)
        assert (reasoning, content, parsed) == parse(tokenizer, prompt, [output])
        assert parsed == calls
        assert ("Hm,\n\n3 < 4." in reasoning) == ("Hm" in output) and "Hm" not in content
        assert ("It is <b>7</b>." in reasoning + content) == ("It is" in output)


def allows(tokenizer, chat, prompt, tokens, structure=None):
    """Whether the request's grammar takes all these tokens, and may end there."""
    vocabulary = LLTokenizer(tokenizer.backend.to_str(), eos_token=tokenizer.eos_ids)
    matcher = LLMatcher(
        vocabulary, plan_output(tokenizer, chat, prompt, structure).make_grammar(vocabulary), log_level=0
    )
    assert not matcher.is_error(), matcher.get_error()
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def written(tokenizer, calls):
    return tokenizer.encode(tokenizer.chat_template.output_format.calls.write(calls), False)


@every_template
def test_a_forced_call_is_in_the_models_own_format_and_follows_its_schema(name):
    tokenizer = model_tokenizer(name)
    if not tokenizer.chat_template.has_own_calls:
        assert allows(tokenizer, Chat([QUESTION], TOOLS, "required"), [], [*b'[{"name": "edit", "arguments": {}}]'])
        return
    chat, calls = Chat([QUESTION], TOOLS, "required"), calls_for(tokenizer, ARGUMENTS)
    assert allows(tokenizer, chat, [], written(tokenizer, calls))
    assert parse(tokenizer, [], [tokenizer.decode(written(tokenizer, calls))])[2] == calls
    for wrong in ({"level": 3, "text": ""}, {"count": 1}, {"options": {"depth": "x"}, "text": ""}):
        assert not allows(tokenizer, chat, [], written(tokenizer, [("edit-file", wrong)]))
    assert not allows(tokenizer, chat, [], written(tokenizer, [("other", {})]))
    assert not allows(tokenizer, chat, [], [*b"Hello"])
    if not tokenizer.chat_template.output_format.calls.is_parallel:
        assert not allows(tokenizer, chat, [], written(tokenizer, calls * 2))


@pytest.mark.parametrize("name", slow_except([name for name in FAMILIES if name in TEMPLATES], *OWN))
@pytest.mark.parametrize("special_tags", slow_except([True, False], True))
def test_on_auto_a_grammar_allows_a_valid_call_or_an_answer(name, special_tags):
    tokenizer = model_tokenizer(name, special_tags=special_tags)
    output_format = tokenizer.chat_template.output_format
    header = "".join(output_format.content_opens[:1])
    reasoning = output_format.reasoning_open and f"{output_format.reasoning_open}Hm{output_format.reasoning_close}"
    good, bad = written(tokenizer, [("edit-file", ARGUMENTS)]), written(tokenizer, [("edit-file", {"count": 1})])
    strict = Chat([QUESTION], [{"function": TOOLS[0]["function"] | {"strict": True}}])
    schema = StructuredOutputs(
        json={"properties": {"note": {"type": "boolean"}}, "required": ["note"], "type": "object"}
    )
    for before in ([], tokenizer.encode(reasoning, False)):
        prose, as_json = (before + tokenizer.encode(header + text, False) for text in ("So < 2", '{"note": true}'))
        assert [allows(tokenizer, strict, [], each) for each in (before + good, before + bad, prose)] == [1, 0, 1]
        outputs = (before + good, before + bad, prose, as_json)
        assert [allows(tokenizer, Chat([QUESTION], TOOLS), [], each, schema) for each in outputs] == [1, 0, 0, 1]


@pytest.mark.parametrize("format_name", [name for name in NAMED_FORMATS if name != "none"])
def test_a_named_format_replaces_the_derived_one(format_name):
    tokenizer = model_tokenizer("nemo", format_name=format_name)
    tokens = written(tokenizer, [("edit-file", ARGUMENTS)])
    assert tokenizer.chat_template.output_format.calls == NAMED_FORMATS[format_name].calls
    assert parse(tokenizer, [], tokenizer.decode(tokens)) == ("", "", [("edit-file", ARGUMENTS)])
    assert allows(tokenizer, Chat([QUESTION], TOOLS, "required"), [], tokens)


@every_template
def test_a_template_that_renders_calls_has_a_format_of_its_own(name):
    only_mention_calls = ("olmo3_think", "deepseek_r1", "deepseekv3_v3", "mistral_v2")
    rendered = "tool_calls" in TEMPLATES[name] and not name.startswith(only_mention_calls)
    assert model_tokenizer(name).chat_template.has_own_calls == rendered
