"""The front end's input processing, with scripted workers."""

import asyncio
import shutil
from unittest.mock import Mock

from shoal.config import EngineConfig
from shoal.worker.loading.checkpoint import Checkpoint
from tests.api.scripted import scripted_frontend


def test_a_second_turn_gives_the_template_text_and_objects(frontend):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [{"role": "developer", "content": "Hi"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    tokens = asyncio.run(frontend.tokenize(messages))
    rendered = 'system: Hi<end>assistant: <tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    assert rendered in frontend.tokenizer.decode(tokens)


def test_the_event_loop_goes_on_while_a_long_prompt_is_tokenised(frontend):
    async def count_iterations():
        tokenising, iterations = asyncio.create_task(frontend.tokenize("a " * 500_000)), 0
        while not tokenising.done():
            iterations += 1
            await asyncio.sleep(0)
        return iterations, len(tokenising.result())

    iterations, tokens = asyncio.run(count_iterations())
    assert iterations > 1000 and tokens == 1_000_001


def test_a_roll_starts_from_the_supervisors_model_and_not_from_the_one_that_the_front_end_last_read(qwen, monkeypatch):
    frontend, rolls = scripted_frontend(qwen), []
    monkeypatch.setattr(Checkpoint, "folder", lambda _: qwen)

    async def roll(request):
        rolls.append(request)

    cluster = frontend.supervisor
    cluster.config, cluster.checkpoint, cluster.roll = EngineConfig(model="a/b"), Checkpoint("a/b", "abc"), roll
    asyncio.run(frontend.roll({"max_num_seqs": 3}))
    assert (rolls[0].checkpoint, rolls[0].config.max_num_seqs) == (cluster.checkpoint, 3)


def test_after_a_roll_the_tokenizer_is_loaded_again_only_if_its_files_differ(qwen, tmp_path):
    frontend, folder = scripted_frontend(qwen), shutil.copytree(qwen, tmp_path / "copy")
    cluster, first = frontend.supervisor, frontend.tokenizer
    cluster.config, cluster.checkpoint, cluster.deployment = EngineConfig(model="m"), Mock(folder=lambda: folder), 1
    asyncio.run(frontend.tokenize("Hi"))
    assert frontend.tokenizer is first
    (folder / "chat_template.jinja").write_text("new")
    cluster.deployment = 2
    assert asyncio.run(frontend.tokenize([{"role": "user", "content": "Hi"}])) == list(b"new")
