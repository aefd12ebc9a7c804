"""The disk tier, and connectors in its place. Every Driver is a new worker, as after a restart."""

import shutil
import stat
from functools import partial
from pathlib import Path

import pytest
import torch

from shoal import ConfigError
from shoal.cache import Connector
from shoal.cache.disk import DiskCache
from shoal.kernels.cpu import CpuOps, available_cores
from tests.models import save_model
from tests.worker.driver import Driver, random_tokens

PROMPT = random_tokens(290)
SAMPLED = {"temperature": 0.9, "seed": 7}
STORED = Path(__file__).with_name("stored")


def entries(folder):
    return sorted(folder.glob("shoal-kv-1/??/*"))


def transfer_stat(driver, name):
    return driver.scheduler.kv_transfer.stats()[name]


@pytest.fixture
def restart(tiny, tmp_path):
    return partial(Driver, tiny, disk_cache_dir=tmp_path)


@pytest.mark.parametrize(
    ("family", "settings", "cached"),
    [
        ("llama", {}, 288),
        ("gemma3_text", {"kv_cache_dtype": "fp8"}, 288),
        ("deepseek_v3", {"dtype": "bfloat16"}, 288),
        ("qwen3_next", {}, 256),
        ("qwen3_next", {"tokens_per_block": 128}, 256),
        ("t5", {}, 290),
    ],
)
def test_a_prefix_from_the_disk_gives_the_same_bits(tmp_path, family, settings, cached):
    save_model(tmp_path, family)
    cold, warm = (Driver(tmp_path, disk_cache_dir=tmp_path / "cache", **settings) for _ in range(2))
    expected, answer = cold.ask(PROMPT, 20, **SAMPLED), warm.ask(PROMPT, 20, **SAMPLED)
    assert (expected.cached_tokens, answer.cached_tokens, answer) == (0, cached, expected)
    assert transfer_stat(warm, "restored_blocks") and not transfer_stat(warm, "failed_loads")


def test_it_serves_what_a_running_worker_has_evicted(restart):
    driver = restart(kv_max_tokens=384)
    expected, _, answer = (driver.ask(prompt) for prompt in (PROMPT, random_tokens(350, seed=1), PROMPT))
    assert (answer.cached_tokens, answer) == (288, expected) and transfer_stat(driver, "restored_blocks") == 9


def test_changed_weights_under_the_same_name_miss(tmp_path):
    answers = []
    for seed in (0, 1, 0):
        save_model(tmp_path, seed=seed)
        answers.append(Driver(tmp_path, disk_cache_dir=tmp_path / "cache").ask(PROMPT))
    assert [answer.cached_tokens for answer in answers] == [0, 0, 288]


def test_another_salt_or_other_hardware_misses(restart):
    restart().ask(PROMPT)
    other_build = CpuOps(available_cores()[0], torch.float32, 1)
    other_build.build = "another processor's"
    assert restart(ops=other_build).ask(PROMPT).cached_tokens == 0
    assert restart(dtype="bfloat16").ask(PROMPT).cached_tokens == 0
    assert restart().ask(PROMPT, cache_salt="other").cached_tokens == 0
    assert restart(threads=1, max_num_seqs=3).ask(PROMPT).cached_tokens == 288


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry, other: entry[:-1] + bytes([entry[-1] ^ 1]),
        lambda entry, other: entry[:1000],
        lambda entry, other: b"",
        lambda entry, other: other,
        lambda entry, other: entry.replace(b"SHOALKV\x01", b"SHOALKV\x02"),
    ],
    ids=["a bit", "torn", "empty", "another's", "a later format"],
)
def test_a_damaged_entry_is_a_miss_and_is_rewritten(restart, tmp_path, damage):
    expected = restart().ask(PROMPT)
    victim, other, *_ = entries(tmp_path)
    victim.write_bytes(damage(victim.read_bytes(), other.read_bytes()))
    answer = (driver := restart()).ask(PROMPT)
    assert answer == expected and answer.cached_tokens < 288 and transfer_stat(driver, "failed_loads") == 1
    assert restart().ask(PROMPT).cached_tokens == 288


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it stands in for a full disk")
def test_a_full_disk_is_a_miss_and_leaves_no_part_of_an_entry(restart, tiny, tmp_path):
    driver = restart()
    (tmp_path / "shoal-kv-1/unfinished").symlink_to("/dev/full")
    assert driver.ask(PROMPT) == Driver(tiny).ask(PROMPT)
    assert (transfer_stat(driver, "failed_saves"), entries(tmp_path)) == (1, [])
    driver.ask(PROMPT + PROMPT)
    assert restart().ask(PROMPT).cached_tokens == 288


def test_entries_are_private_to_the_user(restart, tmp_path):
    restart().ask(PROMPT)
    paths = [tmp_path / "shoal-kv-1", *(tmp_path / "shoal-kv-1").rglob("*")]
    assert len(paths) > 9 and {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}


def test_workers_share_one_limit_and_the_longest_unused_leave(tmp_path):
    disks, keys = [DiskCache(str(tmp_path), 40 * 4096) for _ in range(2)], [bytes([i]) * 32 for i in range(100)]
    for number, key in enumerate(keys):
        disks[number % 2].save(key, bytes(4096))
        assert disks[0].contains(keys[:1]) == [True] and len(entries(tmp_path)) <= 40
    assert disks[1].contains([keys[1], keys[99]]) == [False, True]
    (tmp_path / "notes.txt").write_text("the user's own")
    DiskCache(str(tmp_path), 5 * 4096)
    assert len(entries(tmp_path)) == 5 and (tmp_path / "notes.txt").exists()


def test_a_prefix_that_always_hits_on_the_device_stays_on_the_disk(restart):
    driver = restart(disk_cache_size=30 * 20480)
    for seed in range(1, 7):
        driver.ask(PROMPT, 1)
        driver.ask(random_tokens(290, seed=seed), 1)
    assert transfer_stat(driver, "saved_blocks") == 63
    assert restart().ask(PROMPT).cached_tokens == 288


def test_a_new_prefix_loses_its_tail_first(restart):
    restart().ask(PROMPT, 1)
    assert restart(disk_cache_size=8 * 20480).ask(PROMPT, 1).cached_tokens == 256


def test_a_folder_that_is_deleted_fills_again(restart, tmp_path):
    driver = restart()
    shutil.rmtree(tmp_path / "shoal-kv-1")
    driver.ask(PROMPT)
    assert len(entries(tmp_path)) == 9 and stat.S_IMODE((tmp_path / "shoal-kv-1").stat().st_mode) == 0o700


def test_the_first_format_still_reads(tmp_path):
    """These entries were written by the AVX2 build. Never write them anew: add a folder for a new format."""
    if not (cores := [core for core in available_cores() if core.name == "avx2"]):
        pytest.skip("this processor has no AVX2")
    shutil.copytree(STORED / "shoal-kv-1", tmp_path / "shoal-kv-1")
    worker = partial(Driver, STORED, ops=CpuOps(cores[0], torch.bfloat16, 1), load_format="dummy")
    answer = worker(disk_cache_dir=tmp_path).ask(range(70))
    assert (answer.cached_tokens, answer) == (64, worker().ask(range(70)))


STORES = {}


class DictConnector(Connector):
    def __init__(self, name):
        self._entries = STORES.setdefault(name, {})

    def contains(self, keys):
        return [key in self._entries for key in keys]

    def load(self, key):
        return self._entries.get(key)

    def save(self, key, entry):
        self._entries[key] = entry


def test_a_connector_takes_the_disks_place(tiny):
    with_connector = partial(
        Driver, tiny, kv_connector=f"{__name__}:DictConnector", kv_connector_extra_config='{"name": "a"}'
    )
    expected, answer = with_connector().ask(PROMPT), with_connector().ask(PROMPT)
    assert (answer.cached_tokens, answer, len(STORES["a"])) == (288, expected, 9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_connector": "nowhere:Store"}, "No module named 'nowhere'"),
        ({"kv_connector": "builtins:dict"}, "must be a subclass of shoal.cache.Connector"),
        ({"disk_cache_dir": __file__}, "cannot be used"),
        ({"disk_cache_size": "1GB"}, "needs disk_cache_dir"),
        ({"disk_cache_size": "1KiB", "disk_cache_dir": "small"}, "disk_cache_size holds no block"),
    ],
)
def test_a_store_that_cannot_work_is_refused(tiny, tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message):
        Driver(tiny, **settings)
