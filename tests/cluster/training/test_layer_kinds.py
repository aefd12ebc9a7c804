"""After an update, a sleep and a kill, each kind of layer and of sharding answers as a fresh worker does."""

import os
import signal

import numpy as np
import pytest
import torch

from shoal import Engine
from tests.cluster.supervision.streams import workers
from tests.cluster.training.checkpoints import GREEDY, PROMPT, save_two
from tests.embedding_models import save_encoder
from tests.processes import wait_for
from tests.worker.comparison import read_tensors, write_tensors

pytestmark = pytest.mark.slow


def kill_a_shard(engine):
    os.kill(workers(engine)[0]["members"][-1]["pid"], signal.SIGKILL)
    wait_for(lambda: workers(engine)[0]["epoch"])


@pytest.mark.parametrize(
    ("family", "tp_size", "ep_size"),
    [("gemma3_text", 1, 1), ("deepseek_v3", 1, 2), ("qwen3_next", 2, 1), ("t5", 1, 1)],
    ids=["full-and-sliding", "mla-and-expert-parallel", "linear-and-tensor-parallel", "encoder-decoder"],
)
def test_update_sleep_and_kill(shared_ray, tmp_path, family, tp_size, ep_size):
    old, new = save_two(tmp_path, family, (tp_size, ep_size))
    sharding = {"tensor_parallel_size": tp_size, "workers": ep_size, "expert_parallel": ep_size > 1}
    with Engine(old.folder, kv_max_tokens=4096, **sharding) as engine:
        before = engine.generate(PROMPT, GREEDY)
        assert before.weight_version == "default"
        engine.update_weights(new.tensors)
        updated = engine.generate(PROMPT, GREEDY)
        assert updated.logprobs == new.answer() != before.logprobs and not updated.usage.cached_tokens
        engine.sleep(2)
        engine.update_weights(old.folder)
        engine.wake_up()
        assert engine.generate(PROMPT, GREEDY).choices == before.choices
        engine.update_weights(new.folder)
        engine.sleep(1)
        engine.wake_up()
        assert engine.generate(PROMPT, GREEDY).choices == updated.choices
        kill_a_shard(engine)
        replaced = engine.generate(PROMPT, GREEDY)
        assert (replaced.choices, replaced.weight_version) == (updated.choices, "3")


def test_an_encoder_is_updated_while_its_only_worker_is_being_replaced(shared_ray, tmp_path):
    save_encoder(tmp_path)
    tensors = read_tensors(tmp_path)
    write_tensors(tmp_path, tensors | {"unused": torch.ones(1)})  # a replacement must accept it too
    with Engine(tmp_path) as engine:
        before = engine.embed([PROMPT[:20]]).vectors
        engine.update_weights({name: x + 0.1 * torch.randn_like(x) for name, x in tensors.items()})
        assert not np.allclose(engine.embed([PROMPT[:20]]).vectors, before)
        kill_a_shard(engine)
        engine.update_weights(tmp_path)
        assert np.array_equal(engine.embed([PROMPT[:20]]).vectors, before)
