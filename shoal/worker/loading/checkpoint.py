"""Finds a model's files, in a folder or on the Hugging Face hub, and pins their revision."""

import errno
import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shoal.cache.hashing import digest
from shoal.config.engine import MTP, EngineConfig
from shoal.errors import ConfigError
from shoal.worker.loading.file_hash import file_sha256

logger = logging.getLogger(__name__)

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")  # `*` matches in subfolders too
# Needed only by a model without tokenizer.json. A tokenizer's source is read for its split pattern, and never run.
_VOCABULARY_FILES = ("*.model", "*.tiktoken", "vocab.txt", "tokenization*.py")
_UNWRITABLE = (errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EACCES)
_WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"


def _download(model: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Fetch a hub model's files that match the patterns, unless they are cached, and return their folder."""
    from huggingface_hub import errors, snapshot_download
    from tqdm.auto import tqdm

    class DelayedProgressBar(tqdm):  # type: ignore[type-arg]
        """A progress bar that appears only after two seconds, so that cached files show none."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            options.update(delay=2, leave=False, disable=None)
            super().__init__(*args, **options)

    def is_no_retry_notice(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Error while downloading")  # two lines for each of a file's six tries

    (hub_log := logging.getLogger("huggingface_hub.file_download")).addFilter(is_no_retry_notice)
    try:
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=list(patterns), tqdm_class=DelayedProgressBar)
        )
    except errors.GatedRepoError:
        reason = "it is gated. Accept its licence on the hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}. Leave the revision out for the latest"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = (
            "it is neither a folder here nor a model on the hub (a private one needs HF_TOKEN). "
            "One that works is HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        reason = (
            f"it is neither a folder here nor in the hub's cache, and the hub did not give it ({_first_line(error)})"
        )
    except Exception as error:  # the hub's HTTP clients and its Xet client have no exception class in common
        if isinstance(error, OSError) and error.errno in _UNWRITABLE:
            reason = f"the hub's cache cannot be written ({_first_line(error)}). Set HF_HOME to another folder"
        else:
            reason = f"its download failed ({_first_line(error)}). Try again: the files that are complete are kept"
    finally:
        hub_log.removeFilter(is_no_retry_notice)
    raise ConfigError(f"cannot load model {model!r}: {reason}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _download_small_files(model: str, revision: str | None) -> Path:
    """Fetch a hub model's configs and tokenizer, and return their folder."""
    folder = _download(model, revision, _SMALL_FILES)
    return folder if (folder / "tokenizer.json").exists() else _download(model, folder.name, _VOCABULARY_FILES)


@dataclass(frozen=True)
class Checkpoint:
    """A reference to a model's files that means the same on every node: a hub id at a commit, or an absolute path."""

    model: str
    commit: str | None  # None for a folder
    draft: "Checkpoint | None" = None  # the files of `speculative_model`. An MTP head has none of its own

    @classmethod
    def from_config(cls, config: EngineConfig) -> "Checkpoint":
        """Pin the model and the draft model that the settings name."""
        return cls.pin(config.model, config.revision).with_draft(config)

    @classmethod
    def pin(cls, model: str, revision: str | None) -> "Checkpoint":
        """Resolve a folder to its absolute path, or a hub id and revision to a commit."""
        if not (folder := Path(model).expanduser()).is_dir():
            return cls(model, _download_small_files(model, revision).name)
        if revision is not None:
            raise ConfigError(f"{model!r} is a folder, which has no revisions: leave the revision out")
        return cls(str(folder.resolve()), None)

    def with_draft(self, config: EngineConfig) -> "Checkpoint":
        """This checkpoint with the settings' draft model pinned, unless it already has one."""
        if self.draft or not config.speculative_model or config.speculative_model == MTP:
            return self
        try:
            return replace(self, draft=self.pin(config.speculative_model, None))
        except ConfigError as error:
            raise ConfigError(f"speculative_model: {error}") from None

    def download_weights(self) -> None:
        """Download the draft model's weights and the model's. Raises ConfigError if either has none."""
        for checkpoint in filter(None, (self.draft, self)):
            checkpoint.weight_files()

    def folder(self, patterns: Sequence[str] = ()) -> Path:
        """The local folder with the files that match the patterns: by default the config and the tokenizer."""
        if self.commit is not None and patterns:
            return _download(self.model, self.commit, patterns)
        if self.commit is not None:
            return _download_small_files(self.model, self.commit)
        if not Path(self.model).is_dir():
            raise ConfigError(f"{self.model} is not on every node: put it on shared storage, or use a hub id")
        return Path(self.model)

    def weight_files(self) -> list[Path]:
        """The local paths of the safetensors files, which are downloaded if they are not cached.

        As in transformers, the file that config.json names comes first, then a single file, and then an index of
        shards. Saving a model whole, where it was once saved in shards, leaves the old index behind.
        """
        folder = self.folder()
        named = read_json(folder / "config.json").get("transformers_weights")
        if named and not named.endswith(".index.json"):
            names = [named]
        else:
            shards = sorted(set(read_json(folder / (named or _SHARD_INDEX)).get("weight_map", {}).values()))
            names = shards if named else self._whole_or(shards)
        folder = self.folder(names)
        files = [folder / name for name in names]
        for file in files:
            if not file.is_file():
                raise ConfigError(
                    f"{self.model} has no {file.name}. Weights must be in safetensors: to convert a pytorch_model.bin, "
                    "load the model in transformers or sentence-transformers, and save it. "
                    "--load-format dummy runs without any"
                )
        if (folder / "adapter_config.json").exists():
            logger.warning("%s has an adapter, which Shoal ignores: merge it, if that has not been done", self.model)
        return files

    def _whole_or(self, shards: list[str]) -> list[str]:
        """The single file's name if it exists or there are no shards; otherwise the shards' names."""
        if shards in ([], [_WEIGHTS]):
            return [_WEIGHTS]
        folder = self.folder([_WEIGHTS])
        if _WEIGHTS in shards or not (folder / _WEIGHTS).is_file():
            return shards
        if all((folder / name).is_file() for name in shards):
            logger.warning("%s has both %s and shards. As in transformers, the shards are ignored", folder, _WEIGHTS)
        return [_WEIGHTS]


def _decode_float(value: dict[str, Any]) -> Any:
    """transformers writes an infinity as {"__float__": "Infinity"}, since JSON has none."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object from a file. A missing file gives an empty dict."""
    try:
        return dict(json.loads(path.read_bytes(), object_hook=_decode_float)) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path} is not a JSON object: {error}") from None


def fingerprint(files: Sequence[Path]) -> bytes:
    """Hash the files' content, so that changed weights under an old name are noticed."""
    with ThreadPoolExecutor(8) as threads:
        return digest(*threads.map(file_sha256, files))


def model_fingerprint(config_json: dict[str, Any], files_fingerprint: bytes) -> bytes:
    """Hash a checkpoint's config.json together with the `fingerprint` of its weight files."""
    return digest(json.dumps(config_json, sort_keys=True).encode(), files_fingerprint)
