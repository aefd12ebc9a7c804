"""Grammars are built in processes that stop with their requests, and the stated limits on them hold."""

import asyncio
import json
import random
import signal
import string
from functools import partial

import psutil
import pytest
from llguidance import LLMatcher

from shoal import Chat, RequestError, SamplingParams, StructuredOutputs
from shoal.api.text import grammar_builder
from shoal.api.text.grammar_builder import GrammarBuilder
from shoal.request import MAX_SCHEMA_CHARACTERS
from shoal.worker.scheduling.grammar_process import parser_limits
from shoal.worker.scheduling.grammar_server import load_tokenizer
from tests.api.examples import HELLO
from tests.api.text.grammar_jobs import allocate, note_and_spin, note_call
from tests.models import EOS, VOCABULARY
from tests.processes import is_alive


@pytest.fixture
def builder(qwen, monkeypatch):
    monkeypatch.setattr(grammar_builder, "_QUEUES", ((0.3, 1), (3600, 1)))
    yield (builder := GrammarBuilder(qwen, VOCABULARY, [EOS]))
    builder.close()


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


def noted(path):
    return list(map(int, path.read_text().split())) if path.exists() else []


def test_a_quick_grammar_passes_endless_ones_which_stop_with_their_last_request(builder, tmp_path):
    async def run():
        first, second = tmp_path / "first", tmp_path / "second"
        tasks = [asyncio.create_task(builder.build(partial(note_and_spin, each))) for each in (first, first, second)]
        await until(lambda: len(noted(first)) == 2 and noted(second))  # the first has filled the slow queue
        assert await builder.build(partial(note_call, tmp_path / "quick")) == 'start: "a"'
        process = psutil.Process(noted(first)[1])
        tasks[0].cancel()
        await asyncio.wait(tasks[:1])
        assert is_alive(process) and len(noted(second)) == 1
        tasks[1].cancel()
        await until(lambda: not is_alive(process) and len(noted(second)) == 2)

    asyncio.run(run())


def test_equal_requests_share_one_build(builder, tmp_path):
    async def run():
        make_grammar = partial(note_call, tmp_path / "calls")
        await asyncio.gather(*(builder.build(make_grammar) for _ in range(5)))
        await builder.build(make_grammar)

    asyncio.run(run())
    assert len(noted(tmp_path / "calls")) == 1


def test_a_grammar_that_exceeds_a_limit_is_refused_by_its_name(qwen, tmp_path, monkeypatch):
    monkeypatch.setattr(grammar_builder, "_QUEUES", ((0.2, 1),))
    builder = GrammarBuilder(qwen, VOCABULARY, [EOS])
    with pytest.raises(RequestError, match="s to compile"):
        asyncio.run(builder.build(partial(note_and_spin, tmp_path / "calls")))
    with pytest.raises(RequestError, match="over 1GiB of memory"):
        asyncio.run(builder.build(partial(allocate, 2 << 30)))


def words(number, length):
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_letters, k=length)) for _ in range(number)]


def assert_allows(frontend, folder, prompt, text, **params):
    """Follow the request's grammar through this text, with a bitmask for each token as on a worker."""
    grammar = asyncio.run(frontend.prepare(prompt, SamplingParams(**params))).choices[0].request.grammar
    matcher = LLMatcher(load_tokenizer(folder, VOCABULARY, [EOS]), grammar, limits=parser_limits(grammar))
    for token in text.encode():
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()[:200]
    assert matcher.is_accepting()


def test_the_longest_choice_works(frontend, qwen):
    choice = words(4096, 1024)
    assert_allows(frontend, qwen, "a", choice[-1], structured_outputs={"choice": choice})
    with pytest.raises(RequestError, match="at most 4096"):
        StructuredOutputs(choice=[*choice, "more"])


def test_a_schema_may_have_a_thousand_optional_properties(frontend, qwen):
    names = words(1000, 8)
    schema = {"type": "object", "properties": {name: {"type": "null"} for name in names}}
    answer = json.dumps(dict.fromkeys(names[3::400]))
    assert_allows(frontend, qwen, "a", answer, structured_outputs={"json": schema, "strict": True})


def test_the_longest_regex_works(frontend, qwen):
    options = words(MAX_SCHEMA_CHARACTERS // 16, 15)
    regex = "|".join(options) + "a"
    assert len(regex) == MAX_SCHEMA_CHARACTERS
    assert_allows(frontend, qwen, "a", options[-2], structured_outputs={"regex": regex})


def test_a_call_may_be_forced_among_the_most_and_largest_tools(frontend, qwen):
    def chat(size):
        parameters = {"type": "object", "properties": {"a": {"type": "null"}}, "description": ""}
        parameters["description"] = "é" * (size - 8 - len(json.dumps(parameters)))
        return Chat(HELLO, [{"function": {"name": name, "parameters": parameters}} for name in names], "required")

    names, size = words(512, 8), MAX_SCHEMA_CHARACTERS // 512
    call = frontend.tokenizer.chat_template.output_format.calls.write([(names[-1], {"a": None})])
    assert_allows(frontend, qwen, chat(size), call, truncate_prompt_tokens=8)


def test_a_regex_that_explodes_never_reaches_a_worker(frontend):
    with pytest.raises(RequestError, match="the grammar cannot be followed"):
        asyncio.run(frontend.prepare("a", SamplingParams(structured_outputs={"regex": "((a{1000}){1000}){1000}"})))


def test_a_program_that_ignores_sigchld_still_learns_why_a_grammar_failed(builder):
    handler = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which its child processes inherit
    try:
        with pytest.raises(RequestError, match="over 1GiB of memory"):
            asyncio.run(builder.build(partial(allocate, 2 << 30)))
    finally:
        signal.signal(signal.SIGCHLD, handler)


def test_a_tokenizer_that_could_not_be_read_is_read_again(qwen, tmp_path):
    builder, make_grammar = GrammarBuilder(tmp_path, VOCABULARY, [EOS]), partial(note_call, tmp_path / "calls")
    (tmp_path / "tokenizer.json").mkdir()
    with pytest.raises(IsADirectoryError):
        asyncio.run(builder.build(make_grammar))
    (tmp_path / "tokenizer.json").rmdir()
    (tmp_path / "tokenizer.json").symlink_to(qwen / "tokenizer.json")
    assert asyncio.run(builder.build(make_grammar)) == 'start: "a"'
