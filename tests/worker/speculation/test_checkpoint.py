"""A draft model's files are pinned once, before any worker starts, and so mean the same to every worker."""

import shutil

import huggingface_hub
import pytest

from shoal import ConfigError
from shoal.cluster.supervision.rolling_upgrade import rolled_checkpoint, rolled_config
from shoal.config import EngineConfig
from shoal.worker.build import validate
from shoal.worker.loading.checkpoint import Checkpoint
from tests.models import save_config


class Hub:
    """A stand-in for the hub. Every commit of every model has the same files."""

    def __init__(self, files, cache):
        self.files, self.cache = files, cache
        self.latest, self.downloads = "first", []

    def snapshot_download(self, model, revision, allow_patterns, **_):
        self.downloads.append((model, revision, allow_patterns))
        return shutil.copytree(self.files, self.cache / (revision or self.latest), dirs_exist_ok=True)


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    hub = Hub(tiny, tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    return hub


def test_a_later_worker_takes_the_commit_that_the_first_ones_had(tiny, hub):
    checkpoint = Checkpoint.from_config(config := EngineConfig(model=str(tiny), speculative_model="some/draft"))
    hub.latest = "second"
    assert validate(config, checkpoint).draft.checkpoint == Checkpoint("some/draft", "first")
    checkpoint.download_weights()
    assert hub.downloads[-1] == ("some/draft", "first", ["model.safetensors"])


@pytest.mark.parametrize(
    ("changes", "commits"),
    [
        ({}, ("first", "first")),
        ({"model": "some/other"}, ("second", "first")),
        ({"speculative_model": "some/draft"}, ("first", "second")),
        ({"speculative_model": "mtp"}, ("first", None)),
        ({"speculative_model": None}, ("first", None)),
    ],
    ids=str,
)
def test_a_roll_pins_again_only_what_it_names(hub, changes, commits):
    current = Checkpoint.from_config(config := EngineConfig(model="some/model", speculative_model="some/draft"))
    hub.latest = "second"
    rolled = rolled_checkpoint(current, rolled_config(config, changes), changes)
    assert (rolled.commit, rolled.draft and rolled.draft.commit) == commits


def test_a_relative_path_reaches_a_worker_with_another_working_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    checkpoint = Checkpoint.from_config(config := EngineConfig(model=str(tiny), speculative_model=tiny.name))
    monkeypatch.chdir(tmp_path)
    assert validate(config, checkpoint).draft.checkpoint.folder() == tiny.resolve()


def test_a_missing_folder_or_missing_weights_are_refused_before_a_worker_loads(tiny, tmp_path):
    config = EngineConfig(model=str(tiny), speculative_model=str(tmp_path / "draft"))
    with pytest.raises(ConfigError, match=r"speculative_model: cannot load model .* neither a folder here nor"):
        Checkpoint.from_config(config)
    save_config(tmp_path / "draft")
    with pytest.raises(ConfigError, match=r"draft has no model\.safetensors"):
        Checkpoint.from_config(config).download_weights()
