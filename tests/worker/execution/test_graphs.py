"""Graphs on simulated GPUs: padded steps, and steps that hold collectives, give the bits of eager ones."""

from dataclasses import replace

import pytest

from shoal.worker.execution import graphs, staging
from shoal.worker.execution.forward_batch import BatchShape
from tests.models import save_model
from tests.worker.comparison import largest_error
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.execution.simulated_gpu import SimulatedGpu, SimulatedOps

SMALL = {"tokens_per_block": 8, "max_num_seqs": 4, "max_num_batched_tokens": 24, "max_model_len": 64}


def loads():
    """Requests for two workers. The second runs out of them first, and then runs dummy batches."""
    guided = replace(request(random_tokens(3), 5, temperature=1, seed=2), grammar="start: /[a-z]{9}/")
    first = [request(random_tokens(46), 8), request(random_tokens(5, seed=1), 6, temperature=0.8, seed=1), guided]
    return first, [request(random_tokens(13, seed=2), 2)]


def note_shapes(worker):
    """Return a list that gets the shape of each of the worker's forward passes, or None for an eager one."""
    shapes, dispatcher = [], worker.runner.graphs
    choose = dispatcher.choose_forward

    def noting(*arguments):
        shape, run = choose(*arguments)
        shapes.append(shape if run in dispatcher._forward_graphs.values() else None)
        return shape, run

    dispatcher.choose_forward = noting
    return shapes


def test_a_step_is_padded_to_the_next_graph_unless_it_is_too_long(tiny, monkeypatch):
    monkeypatch.setattr(graphs, "_MAX_MIXED_ROWS", 16)
    prompts = [random_tokens(length, seed=length) for length in (2, 3, 30)]
    expected = Driver(tiny, **SMALL).run(*(request(prompt, 3) for prompt in prompts))
    with SimulatedGpu() as gpu:
        driver = Driver(tiny, ops=SimulatedOps(gpu), **SMALL)
        shapes = note_shapes(driver.worker)
        assert driver.run(*(request(prompt, 3) for prompt in prompts)) == expected
    # 24 prompt tokens; two decodes and 11 prompt tokens; three decodes; one.
    assert shapes == [None, BatchShape(16, 4, 16), BatchShape.of_decode(4), BatchShape.of_decode(1)]


def test_table_updates_that_outgrow_the_staged_arrays_are_all_applied(tiny, monkeypatch):
    expected = Driver(tiny, **SMALL).ask(random_tokens(30))
    monkeypatch.setattr(staging, "_MAX_TABLE_UPDATES", 2)
    with SimulatedGpu() as gpu:
        assert Driver(tiny, ops=SimulatedOps(gpu), **SMALL).ask(random_tokens(30)) == expected


@pytest.mark.parametrize(
    ("family", "tp_size", "ep_size", "drafts"),
    [
        ("qwen3_moe", 1, 2, 0),
        pytest.param("deepseek_v3", 1, 3, 2, marks=pytest.mark.slow),
        pytest.param("qwen3_next", 2, 2, 0, marks=pytest.mark.slow),
    ],
)
def test_parallel_workers_replay_the_same_graphs(tmp_path, monkeypatch, family, tp_size, ep_size, drafts):
    monkeypatch.setattr(graphs, "_MAX_MIXED_ROWS", 16)
    reference = save_model(tmp_path, family)
    settings = SMALL | {"on_gpus": True, "kv_max_tokens": 512}
    replaying = Sharded(tmp_path, tp_size, ep_size, speculative_tokens=drafts, **settings)
    first, *others = map(note_shapes, replaying.processes)
    first_load, second_load = loads()
    answers = replaying.run(first_load, second_load)
    assert all(shapes == first for shapes in others)
    assert None in first and {shape.max_query_len > 1 for shape in first if shape} == {True, False}

    for answer, each in zip(answers, first_load + second_load, strict=True):
        assert largest_error(answer, reference, each.prompt) < 1e-3
    eager = Sharded(tmp_path, tp_size, ep_size, enforce_eager=True, **settings)
    assert eager.run(*loads()[::-1]) == answers[3:] + answers[:3]  # each request on the other worker
