"""A real worker reads blocks out for a peer, on a thread beside its steps."""

from concurrent.futures import Future
from unittest.mock import Mock

import pytest

from shoal.worker.execution.block_storage import BlockStorage
from tests.processes import wait_for
from tests.worker.driver import Driver, random_tokens


@pytest.fixture
def holder(tiny):
    driver = Driver(tiny)
    driver.ask(random_tokens(100), 1)
    return driver


def export(driver):
    refs = [(group, meta.hash) for group, meta in driver.core.hot_blocks(1)]
    driver.core.export_blocks(refs, answer := Future())
    return refs, answer


def test_a_peer_waits_only_for_the_step_that_reads_its_blocks(holder):
    refs, answer = export(holder)
    holder.core.step()
    assert len(answer.result(60).blocks) == len(refs) > 0
    assert holder.core.is_quiescent


def test_a_read_that_fails_stops_the_worker(holder, monkeypatch):
    monkeypatch.setattr(BlockStorage, "_download", Mock(side_effect=MemoryError))
    _, answer = export(holder)
    with pytest.raises(MemoryError):
        wait_for(holder.core.step)
    assert not answer.done()
