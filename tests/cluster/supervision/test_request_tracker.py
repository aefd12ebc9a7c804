"""The request tracker on a fake cluster: attempts, routing, failover and quarantine, without Ray."""

import asyncio
import functools
import subprocess
import sys
from array import array
from dataclasses import dataclass, field, replace

import pytest

from shoal import EngineError, GenerationError, RequestError, SamplingParams
from shoal.cluster.commands import decode_commands, encode_commands
from shoal.cluster.messages import Failure
from shoal.cluster.supervision.deployment import Deployment
from shoal.cluster.supervision.request_tracker import RequestTracker
from shoal.config import EngineConfig
from shoal.request import EvictionHint, Output, Request

KILL, CRASH = Failure("it is gone"), Failure("it crashed", crashed=True)
FIRST = Deployment(0, EngineConfig(model="m"), None, None)


@dataclass(eq=False)
class FakeWorker:
    rank: int
    name: str
    prefill_only: bool = False
    deployment: Deployment = FIRST
    submitted: asyncio.Queue = field(default_factory=asyncio.Queue)
    aborted: list = field(default_factory=list)

    def submit(self, request):
        self.submitted.put_nowait(request)

    def abort(self, request_id):
        self.aborted.append(request_id)


class FakeCluster:
    """Sends a request to the first worker, or to the last if the request has a KV source."""

    has_encoder = False
    hint = None

    def __init__(self):
        self.workers = [FakeWorker(0, "first"), FakeWorker(1, "second")]
        self.routed, self.unsent = [], []
        self.while_routing = lambda: None
        self.tracker = RequestTracker(self)

    def ready_workers(self):
        return self.workers

    async def route(self, requests, unsent):
        self.routed += requests
        self.unsent += unsent
        await asyncio.sleep(0)
        self.while_routing()
        return [(self.workers[-1 if request.has_kv_source else 0], None, self.hint) for request in requests]

    def submit(self):
        """Returns the tracked request, and the list that receives its outputs and its error."""
        received = []
        return self.tracker.submit(Request("r", [1, 2], SamplingParams(), 100, [], 0), received.append), received

    def emit(self, attempt, *tokens, **fields):
        """Deliver an attempt's first output."""
        self.tracker.on_outputs([Output(attempt.id, len(attempt.generated), list(tokens), 0, **fields)])

    async def next_attempt(self, index=0):
        return await self.workers[index].submitted.get()

    def replace_first_worker(self):
        """Fail the first worker, with a replacement ready at once. Returns the future of the diagnosis."""
        lost, self.workers[0] = self.workers[0], FakeWorker(0, "replacement")
        self.tracker.on_worker_lost(lost, diagnosis := asyncio.Future())
        return diagnosis


async def start_prefill(cluster):
    """Returns a tracked request, its attempt on the prefill worker, and its prefetch on the decode worker."""
    cluster.workers[0].prefill_only = True
    tracked, _ = cluster.submit()
    return tracked, await cluster.next_attempt(), await cluster.next_attempt(1)


async def diagnose(diagnosis, failure):
    """Returns when the tracker has acted on the diagnosis, since a future's callbacks run in order."""
    diagnosis.add_done_callback((done := asyncio.Future()).set_result)
    diagnosis.set_result(failure)
    await done


def on_a_fake_cluster(test):
    """Run an async test, passing it a `FakeCluster` whose tracker is running."""

    async def run():
        cluster = FakeCluster()
        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            running = tasks.create_task(cluster.tracker.run())
            await test(cluster)
            running.cancel()

    wrapper = functools.wraps(test)(lambda: asyncio.run(run()))
    del wrapper.__wrapped__  # or pytest would take `cluster` for a fixture
    return wrapper


def test_the_tracker_does_not_import_ray():
    program = "import sys, shoal.cluster.supervision.request_tracker; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@on_a_fake_cluster
async def test_a_finished_request_is_closed_without_an_abort(cluster):
    _, received = cluster.submit()
    attempt = await cluster.next_attempt()
    assert cluster.tracker.stats() == {"open_requests": 1, "failovers": 0}
    cluster.emit(attempt, 7, finish_reason="stop")
    assert [output.tokens for output in received] == [[7]]
    assert (cluster.tracker.stats()["open_requests"], cluster.workers[0].aborted) == (0, [])


@on_a_fake_cluster
async def test_a_workers_error_ends_the_request_with_the_matching_exception(cluster):
    for finish_reason, error_type in (("refused", RequestError), ("failed", GenerationError)):
        _, received = cluster.submit()
        cluster.emit(await cluster.next_attempt(), finish_reason=finish_reason, error="why")
        assert [(type(error), str(error)) for error in received] == [(error_type, "why")]


@on_a_fake_cluster
async def test_a_request_that_is_aborted_while_it_is_routed_is_reported_as_unsent(cluster):
    tracked, _ = cluster.submit()
    cluster.while_routing = lambda: cluster.routed and cluster.tracker.abort(tracked)
    while not cluster.unsent:
        await asyncio.sleep(0)
    assert cluster.unsent == [request.id for request in cluster.routed]
    assert cluster.workers[0].submitted.empty()


@on_a_fake_cluster
async def test_a_paused_request_resumes_from_its_tokens_and_its_old_attempt_is_ignored(cluster):
    tracked, received = cluster.submit()
    cluster.emit(first := await cluster.next_attempt(), 7)
    cluster.tracker.pause(tracked)
    cluster.tracker.on_outputs([Output(first.id, 1, [8], 0)])
    cluster.tracker.resume(tracked)
    second = await cluster.next_attempt()
    assert (cluster.workers[0].aborted, second.generated, len(received)) == ([first.id], [7], 1)
    assert second.id != first.id and cluster.routed[-1].tokens == array("i", [1, 2, 7]).tobytes()


@on_a_fake_cluster
async def test_a_request_leaves_a_prefill_worker_after_its_first_token_and_pulls_from_it(cluster):
    _, prefill, prefetch = await start_prefill(cluster)
    assert (prefetch.is_prefetch, prefetch.kv_source, prefill.is_prefetch) == (True, "first", False)
    cluster.emit(prefill, 7)
    decode = await cluster.next_attempt(1)
    assert (decode.generated, decode.kv_source, cluster.workers[0].aborted) == ([7], "first", [prefill.id])
    assert (decode.id, decode.is_prefetch, cluster.workers[1].aborted) == (prefetch.id, False, [])
    assert [request.id for request in cluster.routed] == [prefill.id, decode.id]


@on_a_fake_cluster
async def test_a_first_token_that_comes_while_the_decode_worker_is_being_chosen_cancels_the_reservation(cluster):
    cluster.workers[0].prefill_only = True
    cluster.submit()
    cluster.emit(await cluster.next_attempt(), 7)
    decode = await cluster.next_attempt(1)
    assert (decode.is_prefetch, decode.kv_source, cluster.unsent) == (False, "first", [cluster.routed[1].id])


@on_a_fake_cluster
async def test_a_prefetch_is_aborted_with_its_request_and_with_its_prefill_worker(cluster):
    tracked, _, first = await start_prefill(cluster)
    cluster.tracker.abort(tracked)
    _, _, second = await start_prefill(cluster)
    cluster.replace_first_worker()
    assert cluster.workers[1].aborted == [first.id, second.id]


@on_a_fake_cluster
async def test_a_prefetch_moves_on_if_its_decode_worker_is_lost(cluster):
    _, prefill, _ = await start_prefill(cluster)
    lost, cluster.workers[1] = cluster.workers[1], FakeWorker(1, "replacement")
    cluster.tracker.on_worker_lost(lost, asyncio.Future())
    prefetch = await cluster.next_attempt(1)
    cluster.emit(prefill, 7)
    assert prefetch.is_prefetch and (await cluster.next_attempt(1)).id == prefetch.id
    assert cluster.tracker.stats()["failovers"] == 0


@on_a_fake_cluster
async def test_a_decode_worker_that_takes_no_more_requests_loses_its_reservation(cluster):
    _, prefill, prefetch = await start_prefill(cluster)
    draining, cluster.workers[1] = cluster.workers[1], FakeWorker(2, "third")
    cluster.emit(prefill, 7)
    assert (await cluster.next_attempt(1)).kv_source == "first" and draining.aborted == [prefetch.id]


@on_a_fake_cluster
async def test_a_drained_workers_request_pulls_from_it_and_counts_as_no_failover(cluster):
    cluster.submit()
    await cluster.next_attempt()
    cluster.tracker.on_worker_lost(cluster.workers.pop(0), None)
    assert (await cluster.next_attempt()).kv_source == "first"
    assert cluster.tracker.stats()["failovers"] == 0


@on_a_fake_cluster
async def test_a_killed_workers_request_continues_before_the_diagnosis_and_is_not_quarantined(cluster):
    tracked, _ = cluster.submit()
    cluster.emit(await cluster.next_attempt(), 7)
    diagnosis = cluster.replace_first_worker()
    attempt = await cluster.next_attempt()
    await diagnose(diagnosis, KILL)
    assert (attempt.generated, attempt.kv_source, tracked.is_quarantined) == ([7], None, False)
    assert (cluster.workers[0].aborted, cluster.tracker.stats()["failovers"]) == ([], 1)


@on_a_fake_cluster
async def test_a_crash_quarantines_every_request_and_a_crash_in_isolation_fails_only_one(cluster):
    (_, guilty), (_, innocent) = cluster.submit(), cluster.submit()
    await cluster.next_attempt()
    await diagnose(cluster.replace_first_worker(), CRASH)
    attempts = [await cluster.next_attempt(), await cluster.next_attempt()]
    assert [attempt.quarantined_until for attempt in attempts] == [8, 8]
    await diagnose(cluster.replace_first_worker(), Failure("it crashed", True, isolated_id=attempts[0].id))
    cluster.emit(await cluster.next_attempt(), 7)
    assert "even in isolation" in str(*guilty) and [output.tokens for output in innocent] == [[7]]
    assert cluster.workers[0].submitted.empty()


@on_a_fake_cluster
async def test_a_hung_gpu_counts_against_a_request_only_when_it_hangs_again_at_the_same_place(cluster):
    hang = Failure("it hung", crashed=True, gpu_hung=True)
    tracked, received = cluster.submit()
    for _ in range(2):
        cluster.emit(await cluster.next_attempt(), *range(8))
        await diagnose(cluster.replace_first_worker(), hang)
        assert not tracked.is_quarantined
    await cluster.next_attempt()
    await diagnose(cluster.replace_first_worker(), hang)
    isolated = await cluster.next_attempt()
    assert isolated.quarantined_until == 24
    await diagnose(cluster.replace_first_worker(), replace(hang, isolated_id=isolated.id))
    assert "even in isolation" in str(received[-1])


@on_a_fake_cluster
async def test_a_request_that_freezes_every_worker_is_failed_but_one_freeze_does_not_count(cluster):
    tracked, received = cluster.submit()
    for number in range(6):
        assert not received and tracked.is_quarantined == (number > 1)
        while not tracked.worker:
            await cluster.next_attempt()
        await diagnose(cluster.replace_first_worker(), Failure("it froze", froze=True))
    assert "workers keep crashing before this request runs: it froze" in str(*received)


@on_a_fake_cluster
async def test_long_prompts_are_routed_a_few_at_a_time(cluster):
    prompt, totals = [1] * 400_000, set()
    cluster.while_routing = lambda: totals.add(len(cluster.routed))
    for _ in range(7):
        cluster.tracker.submit(Request("r", prompt, SamplingParams(), 1, [], 0), print)
    for _ in range(7):
        await cluster.next_attempt()
    assert totals - {0} == {3, 6, 7}


@on_a_fake_cluster
async def test_a_first_hang_does_not_fail_a_request_that_is_isolated_for_another_reason(cluster):
    _, received = cluster.submit()
    await cluster.next_attempt()
    await diagnose(cluster.replace_first_worker(), CRASH)
    isolated = await cluster.next_attempt()
    await diagnose(cluster.replace_first_worker(), Failure("it hung", True, isolated.id, gpu_hung=True))
    cluster.emit(await cluster.next_attempt(), 7)
    assert [output.tokens for output in received] == [[7]]


@on_a_fake_cluster
async def test_repeated_crashes_that_identify_no_request_end_in_an_error(cluster):
    _, received = cluster.submit()
    for _ in range(5):
        assert not received
        await cluster.next_attempt()
        await diagnose(cluster.replace_first_worker(), CRASH)
    assert "workers keep crashing" in str(*received) and not cluster.tracker.stats()["open_requests"]


@on_a_fake_cluster
async def test_a_late_diagnosis_resubmits_a_request_only_if_it_was_not_yet_quarantined(cluster):
    """A quarantined request keeps its attempt id, which the next crash record may name."""
    tracked, _ = cluster.submit()
    diagnoses = []
    for _ in range(2):
        await cluster.next_attempt()
        diagnoses.append(cluster.replace_first_worker())
    before = await cluster.next_attempt()
    await diagnose(diagnoses[0], CRASH)
    after = await cluster.next_attempt()
    await diagnose(diagnoses[1], CRASH)
    assert (before.quarantined_until, after.quarantined_until) == (0, 8)
    assert (cluster.workers[0].aborted, tracked.attempt_id) == ([before.id], after.id)


@on_a_fake_cluster
async def test_when_no_worker_can_start_open_requests_fail_and_later_ones_wait_for_a_worker(cluster):
    workers, cluster.workers = cluster.workers, []
    _, received = cluster.submit()
    cluster.tracker.on_unavailable("no worker is left")
    assert [(type(error), str(error)) for error in received] == [(EngineError, "no worker is left")]
    tracked, _ = cluster.submit()
    cluster.workers = workers
    cluster.tracker.on_workers_changed()
    assert (await cluster.next_attempt()).id == tracked.attempt_id


def test_a_stopped_tracker_fails_its_requests_and_refuses_new_ones():
    async def run():
        cluster = FakeCluster()
        running = asyncio.create_task(cluster.tracker.run())
        _, received = cluster.submit()
        await cluster.next_attempt()
        running.cancel()
        await asyncio.wait([running])
        assert str(*received) == "the engine has stopped"
        with pytest.raises(EngineError, match="has stopped"):
            cluster.submit()

    asyncio.run(run())


@on_a_fake_cluster
async def test_held_requests_go_on_from_their_tokens_when_the_last_reason_ends(cluster):
    tracker, _ = cluster.tracker, cluster.submit()
    first = await cluster.next_attempt()
    cluster.emit(first, 7)
    await tracker.hold_all("a", "keep")
    await tracker.hold_all("b", "wait")  # nothing is in flight, so it returns
    cluster.emit(first, 8)  # from before the hold
    late, _ = cluster.submit()
    tracker.release_all("a")
    assert cluster.workers[0].aborted == [first.id] and late.attempt_id is None
    tracker.release_all("b")
    assert [(await cluster.next_attempt()).generated for _ in range(2)] == [[7], []]


@on_a_fake_cluster
async def test_a_hold_waits_for_requests_through_a_failover_and_a_slow_reader(cluster):
    tracker, (tracked, _) = cluster.tracker, cluster.submit()
    await cluster.next_attempt()
    tracker.pause(tracked)
    holding = asyncio.create_task(tracker.hold_all("a", "wait"))
    await cluster.next_attempt()
    late, _ = cluster.submit()
    tracker.pause(tracked)
    await diagnose(cluster.replace_first_worker(), KILL)
    attempt = await cluster.next_attempt()
    assert not holding.done()
    cluster.emit(attempt, 7, finish_reason="stop")
    await holding
    assert late.is_held


@on_a_fake_cluster
async def test_a_second_hold_does_not_start_a_request_that_a_slow_reader_paused(cluster):
    tracker, (tracked, _) = cluster.tracker, cluster.submit()
    await cluster.next_attempt()
    tracker.pause(tracked)
    await tracker.hold_all("a", "keep")
    await tracker.hold_all("b", "wait")
    tracker.resume(tracked)
    assert tracked.is_held and tracked.attempt_id is None


@on_a_fake_cluster
async def test_a_hold_that_aborts_ends_generation_and_fails_embeddings(cluster):
    _, received = cluster.submit()
    cluster.emit(await cluster.next_attempt(), 7)
    cluster.tracker.submit(Request("e", [1], SamplingParams(), 0, [], 0, pooled=(0, 1)), received.append)
    await cluster.tracker.hold_all("a", "abort")
    assert (received[1].offset, received[1].finish_reason) == (1, "abort") and isinstance(received[2], EngineError)
    assert not cluster.tracker.stats()["open_requests"]


@on_a_fake_cluster
async def test_the_routers_eviction_hint_reaches_the_worker(cluster):
    cluster.hint = EvictionHint((64, 32, 0), (1.0, 2.0, 2.0, 4.0))
    cluster.submit()
    [attempt] = decode_commands(encode_commands([await cluster.next_attempt()]))
    assert attempt.eviction_hint == cluster.hint and attempt.eviction_hint.frequency_class(40) == 1
