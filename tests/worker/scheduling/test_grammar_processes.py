"""A grammar that is slow, too costly or killed affects only its requests. A stopped process stands for a slow one."""

import os
import signal
from collections import defaultdict
from dataclasses import replace

import psutil
import pytest

from shoal.worker.scheduling import grammar
from tests.models import save_model
from tests.processes import is_alive, wait_for
from tests.worker.driver import Answer, Driver, random_tokens, request

ALTERNATING = "start: /([a-z][0-9]){10}/"  # a stale bitmask cannot pass


def guided(seed=0, text=ALTERNATING):
    return replace(request(random_tokens(9, seed), 30, temperature=1, seed=seed), grammar=text)


class Worker(Driver):
    def __init__(self, model, steps_in_flight=1, **settings):
        super().__init__(model, **settings)
        self.core._max_steps_in_flight = steps_in_flight
        self.answers, self.errors = defaultdict(Answer), {}
        self._other_children = set(psutil.Process().children())

    def step_until(self, condition):
        while not condition():
            for output in self.core.step():
                self.answers[output.request_id].add(output)
                self.errors[output.request_id] = output.error

    def start(self, *requests):
        """Add these requests, and run until each has had three tokens."""
        for each in requests:
            self.core.add(each)
        self.step_until(lambda: all(len(self.answers[each.id].tokens) >= 3 for each in requests))

    def finish(self, *requests):
        self.step_until(lambda: all(self.answers[each.id].finish_reason for each in requests))
        return [self.answers[each.id] for each in requests]

    @property
    def server(self):
        [server] = set(psutil.Process().children()) - self._other_children
        return server


@pytest.mark.parametrize(("family", "steps_in_flight"), [("llama", 1), ("llama", 2), ("qwen3_next", 2)])
def test_others_go_on_beside_a_slow_grammar_whose_answer_does_not_change(tmp_path, family, steps_in_flight):
    save_model(tmp_path, family)
    worker, slow = Worker(tmp_path, steps_in_flight), [guided(0), guided(1)]
    worker.start(*slow)
    [process] = worker.server.children()  # one for both requests
    process.suspend()
    others = [guided(2, "start: /[a-z]{8}/"), request(random_tokens(9), 12)]
    worker.start(*others)
    assert [len(answer.tokens) for answer in worker.finish(*others)] == [8, 12]
    assert not any(worker.answers[each.id].finish_reason for each in slow)
    process.resume()
    answers = worker.finish(*slow, *others)
    assert answers == worker.run(*slow, *others) and answers[0].finish_reason == "stop"


def test_a_grammar_that_is_always_slow_gives_the_same_answers_under_preemption(tiny, monkeypatch):
    def requests():
        return [replace(guided(seed), prompt=random_tokens(60, seed)) for seed in range(4)]

    worker = Worker(tiny, 2, kv_max_tokens=192)
    expected = [worker.run(each)[0] for each in requests()]
    monkeypatch.setattr(grammar._Grammar, "is_slow", True)
    monkeypatch.setattr(grammar, "_BATCH_SECONDS", 0)
    assert worker.run(*requests()) == expected and worker.scheduler.queues.num_preemptions


def test_a_grammars_process_is_killed_when_its_last_request_leaves(tiny):
    worker, first, second = Worker(tiny), guided(0), guided(1)
    worker.start(first, second)
    [process] = worker.server.children()
    process.suspend()
    worker.core.step()
    assert worker.core.abort(first.id) and is_alive(process)
    assert worker.core.abort(second.id)
    wait_for(lambda: not is_alive(process))
    assert worker.core.is_idle and not worker.stats["used_num_blocks"]


def test_a_request_outlives_the_death_of_its_grammars_process_and_of_their_server(tiny):
    worker, each = Worker(tiny), guided()
    worker.start(each)
    server = worker.server
    os.killpg(server.pid, signal.SIGKILL)
    wait_for(lambda: not is_alive(server))
    assert worker.finish(each) == worker.run(each) and worker.server != server


def test_a_grammar_that_runs_out_of_time_fails_alone(tiny, monkeypatch):
    monkeypatch.setattr(grammar, "MAX_GRAMMAR_SECONDS", 0.1)
    worker, cheap = Worker(tiny), guided()
    costly = replace(guided(1, "start: s\ns: s s | s s s | /[a-z]/"), generated=[97] * 2000, max_tokens=2001)
    worker.core.add(costly)
    worker.core.add(cheap)
    assert [answer.finish_reason for answer in worker.finish(costly, cheap)] == ["refused", "stop"]
    assert "to find the next tokens" in worker.errors[costly.id]


def test_waiting_requests_start_a_bounded_number_of_processes(tiny, monkeypatch):
    monkeypatch.setattr(grammar, "_MAX_COMPILING", 2)
    worker = Worker(tiny, max_num_seqs=1)
    requests = [guided(0, f"start: /{i}[a-z]{{4}}/") for i in range(8)]
    for each in requests:
        worker.core.add(each)
    counts = []
    worker.step_until(lambda: counts.append(len(worker.scheduler._grammars._grammars)) or worker.core.is_idle)
    assert 2 <= max(counts) <= 4 and all(len(worker.answers[each.id].tokens) == 5 for each in requests)


def test_a_grammar_that_fails_on_the_worker_refuses_all_the_choices_of_a_large_request(tiny):
    worker = Worker(tiny, max_num_seqs=2)
    choices = [replace(guided(seed, "start: missing"), parent_id="parent") for seed in range(4)]
    assert [answer.finish_reason for answer in worker.run(*choices)] == ["refused"] * 4
