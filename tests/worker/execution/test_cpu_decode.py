"""A CPU worker's faster ways to decode, packed weights and shared prefixes, give the answers of the plain ones."""

import pytest
import torch

from shoal.kernels.cpu.attention import CpuAttention
from shoal.kernels.cpu.packed import PackedMatrix
from shoal.kernels.ops import SEGMENT
from tests.models import save_model
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.test_weight_updates import SHORT, resident_bytes, sleep_and_wake, start, update


def is_packed(driver):
    return isinstance(driver.worker.runner.model.lm_head.matrix, PackedMatrix)


@pytest.mark.parametrize("tied", [False, True])
def test_packed_weights_can_be_turned_off_and_follow_an_update_after_sleep(tmp_path, tied):
    save_model(tmp_path / "0", tie_word_embeddings=tied)
    trained = save_model(tmp_path / "1", tie_word_embeddings=tied, seed=1)
    packed = start(tmp_path / "0", dtype="bfloat16")
    assert is_packed(packed)
    assert isinstance(packed.worker.runner.model.embed_tokens.matrix, PackedMatrix) == tied
    before = packed.ask(SHORT)

    plain = Driver(tmp_path / "1", dtype="bfloat16", packed_weights=False)
    assert not is_packed(plain)

    sleep_and_wake(packed, 2)
    update(packed, trained.state_dict())
    assert packed.ask(SHORT) == plain.ask(SHORT) != before


def test_the_plan_has_the_size_of_the_packed_copy_and_sleep_gives_it_back(tmp_path):
    save_model(tmp_path, hidden_size=384, intermediate_size=1024)
    driver = start(tmp_path, dtype="bfloat16")
    copies = [tensor for tensor in driver.worker.runner.model.weight_tensors() if tensor.dtype == torch.uint8]
    planned = driver.worker.plan.packed_bytes
    assert planned == pytest.approx(sum(tensor.nbytes for tensor in copies), rel=0.03)
    assert resident_bytes(copies) >= planned > 0
    driver.core.sleep(2)
    assert resident_bytes(copies) < 0.05 * planned


@pytest.mark.sets_speculation
def test_requests_on_one_prefix_share_its_segments_and_get_their_own_answers(tiny, monkeypatch):
    plans, plan = [], CpuAttention._plan
    monkeypatch.setattr(CpuAttention, "_plan", lambda *arguments: plans.append(plan(*arguments)) or plans[-1])
    prompts = [random_tokens(SEGMENT + 9) + random_tokens(1 + index, seed=1 + index) for index in range(4)]
    alone = Driver(tiny, enable_block_reuse=False)
    expected = [alone.ask(prompt) for prompt in prompts]

    together = Driver(tiny, threads=1)
    together.ask(prompts[0], 1)
    assert together.run(*map(request, prompts)) == expected
    assert plans[-1].runs[:4, 2].tolist() == [0, SEGMENT, SEGMENT, SEGMENT]  # each run's shared positions
