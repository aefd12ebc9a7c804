"""With two steps in flight, a request with a grammar or with draft tokens still takes part in every step."""

from dataclasses import replace

import pytest

from shoal.worker.scheduling import grammar
from tests.cache.fake_runner import VOCABULARY, undisturbed
from tests.cache.rig import Rig, span
from tests.models import save_model
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, random_tokens, request

pytestmark = pytest.mark.sets_speculation


@pytest.fixture(autouse=True)
def no_grammar_is_slow(monkeypatch):
    """However busy the machine is."""
    monkeypatch.setattr(grammar, "_MAX_WAIT_SECONDS", 300)
    monkeypatch.setattr(grammar, "_SLOW_CPU_SECONDS", 300)


def requests():
    """The grammar allows other tokens at each position than at the last, so a stale bitmask cannot pass."""
    guided = replace(request(random_tokens(9), 100, temperature=1, seed=3), grammar="start: /([a-z][0-9]){20}/")
    return guided, request(random_tokens(9, seed=1), 40)


def count_deferred_steps(core):
    bitmasks, deferred = core.scheduler.deferred_grammar_bitmasks, []
    core.scheduler.deferred_grammar_bitmasks = lambda: deferred.append(True) or bitmasks()
    return deferred


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_a_request_with_a_grammar_gets_a_token_in_every_step(tmp_path, family):
    save_model(tmp_path, family)
    overlapped = Driver(tmp_path)
    overlapped.core._max_steps_in_flight = 2
    deferred = count_deferred_steps(overlapped.core)
    guided, plain = requests()
    overlapped.core.add(guided)
    while not (outputs := overlapped.core.step()):  # its grammar compiles
        pass
    overlapped.core.add(plain)
    steps_with_output = [[output.request_id for output in outputs]]
    while not overlapped.core.is_idle:
        steps_with_output.append([output.request_id for output in overlapped.core.step()])
    assert [guided.id in ids for ids in steps_with_output[:41]] == [True] * 40 + [False]
    assert sum(len(ids) == 2 for ids in steps_with_output) >= 38 and len(deferred) >= 39
    assert overlapped.run(*requests()) == Driver(tmp_path).run(*requests())


def test_shards_follow_a_step_that_defers_its_sampling(tiny):
    overlapped = Sharded(tiny, 2)
    core = overlapped.workers[0].core
    core._max_steps_in_flight = 2
    deferred = count_deferred_steps(core)
    assert overlapped.run(requests()) == Sharded(tiny, 2).run(requests()) and len(deferred) >= 39


@pytest.mark.parametrize(("right_every", "most_steps"), [(None, 100), (4, 82), (1, 51)])
def test_a_request_with_drafts_is_never_slower_than_a_plain_one(right_every, most_steps):
    rig = Rig(128, steps_in_flight=2, drafts=1)
    plain, drafting = rig.add(span(0, 5), 100), rig.add(span(50, 5), 100)
    future, proposals = [*undisturbed(drafting.request)[0], 0], []

    def propose(tokens):
        proposals.append(right := future[len(tokens) - 5])
        return (right if right_every and len(proposals) % right_every == 0 else (right + 1) % VOCABULARY,)

    rig.scheduler._sequences[plain.request.id].proposer = None
    rig.scheduler._sequences[drafting.request.id].proposer.propose = propose
    rig.drain()
    batches = [{each.req_index for each in step.scheduled} for step in rig.runner.steps]
    num_steps = sum(1 in batch for batch in batches)
    assert num_steps <= most_steps and batches[:num_steps] == [{0, 1}] * num_steps
    assert len(batches) == 100 and rig.scheduler.num_draft_tokens >= 48
