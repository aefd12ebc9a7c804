"""A disk or a connector that fails costs hits, and never a worker. Every Driver is a new worker."""

import errno
import fcntl
import shutil
import threading
from functools import partial

import pytest

from shoal import ConfigError
from shoal.worker.build import WorkerHooks
from shoal.worker.transfer import opening
from tests.disk_faults import unwritable
from tests.processes import wait_for
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.transfer.test_disk import PROMPT, DictConnector, entries, transfer_stat

REPLACEMENT = WorkerHooks(requires_store=False)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(opening, "_RETRY_SECONDS", 0.01)


@pytest.fixture
def start(tiny, tmp_path):
    return partial(Driver, tiny, disk_cache_dir=tmp_path / "disk")


def wait_until_opened():
    wait_for(lambda: "shoal-store-opener" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize("fault", [errno.EROFS, errno.ENOSPC], ids=errno.errorcode.get)
def test_a_disk_that_takes_no_writes_still_gives_hits_to_old_and_new_workers(start, tmp_path, fault, caplog):
    running, expected = start(), start().ask(PROMPT)
    with unwritable(tmp_path / "disk", fault):
        for driver in (running, start(hooks=REPLACEMENT), start()):
            answer = driver.ask(PROMPT)
            assert (answer.cached_tokens, answer) == (288, expected)
            driver.ask(random_tokens(100, seed=1))
            assert transfer_stat(driver, "failed_saves") and not transfer_stat(driver, "failed_loads")
    assert "cannot be written" in caplog.text and len(entries(tmp_path / "disk")) == 9
    driver.ask(random_tokens(100, seed=2))
    assert len(entries(tmp_path / "disk")) == 9 + 3


def test_a_replacement_starts_without_a_vanished_disk_and_uses_it_once_it_is_back(start, tmp_path, caplog):
    expected = start().ask(PROMPT)
    shutil.rmtree(tmp_path / "disk")
    with unwritable(tmp_path / "disk"):
        with pytest.raises(ConfigError, match=r"cannot be used.*Read-only"):
            start()
        driver = start(hooks=REPLACEMENT)
        assert driver.ask(PROMPT) == expected and transfer_stat(driver, "failed_loads") == 1
    assert caplog.text.count("This worker runs without it") == 1
    wait_until_opened()
    driver.ask(PROMPT + PROMPT)
    assert start().ask(PROMPT).cached_tokens == 288


def test_a_frozen_worker_that_holds_the_folders_lock_stops_no_start_and_no_hit(start, tmp_path):
    start().ask(PROMPT)
    with (tmp_path / "disk/shoal-kv-1/usage").open() as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        assert start().ask(PROMPT, 1).cached_tokens == 288


class UnreliableConnector(DictConnector):
    """Its constructor first calls `connect`, which a test replaces."""

    connect = staticmethod(lambda: None)

    def __init__(self, name):
        self.connect()
        super().__init__(name)


@pytest.fixture
def with_connector(tiny, tmp_path):
    settings = {"kv_connector": f"{__name__}:UnreliableConnector", "kv_connector_extra_config": {"name": tmp_path.name}}
    return partial(Driver, tiny, **settings)


def test_a_replacement_starts_while_its_connector_is_down_and_hits_once_it_is_back(with_connector, monkeypatch):
    def refuse():
        raise ConnectionRefusedError

    first, other = with_connector(), random_tokens(290, seed=1)
    expected = [first.ask(PROMPT), first.ask(other)]
    with monkeypatch.context() as outage:
        outage.setattr(UnreliableConnector, "connect", staticmethod(refuse))
        with pytest.raises(ConfigError, match="ConnectionRefusedError"):
            with_connector()
        during = (driver := with_connector(hooks=REPLACEMENT)).ask(PROMPT)
    wait_until_opened()
    after = driver.ask(other)
    assert ([during, after], during.cached_tokens, after.cached_tokens) == (expected, 0, 288)


def test_a_replacement_serves_while_its_connectors_constructor_hangs(with_connector, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(UnreliableConnector, "connect", staticmethod(lambda: (entered.set(), released.wait())))
    try:
        core = with_connector(hooks=REPLACEMENT).core
        entered.wait()
        core.add(request([1, 2, 3], 1))
        assert wait_for(core.step)[0].finish_reason == "length"
    finally:
        released.set()
