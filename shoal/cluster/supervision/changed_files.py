"""Notices that a model's folder has been overwritten, before a new worker loads it and is refused."""

import asyncio
from contextlib import suppress
from pathlib import Path

from shoal.cluster.supervision.deployment import Deployment
from shoal.errors import ConfigError, RequestError
from shoal.worker.loading.checkpoint import Checkpoint, fingerprint, model_fingerprint, read_json

_HASH_TIMEOUT_SECONDS = 5.0


def file_versions(checkpoint: Checkpoint) -> dict[str, tuple[int, int, int]]:
    """What changes when a folder's weights or config are written. It is empty for a hub model, which cannot change."""
    with suppress(OSError):
        files = (
            []
            if checkpoint.commit
            else [*Path(checkpoint.model).glob("*.safetensors*"), Path(checkpoint.model, "config.json")]
        )
        return {file.name: ((status := file.stat()).st_size, status.st_ctime_ns, status.st_ino) for file in files}
    return {}


async def require_same_files(deployment: Deployment) -> None:
    """Raise RequestError unless the folder still has what the deployment's workers loaded."""
    if await asyncio.to_thread(file_versions, deployment.checkpoint) == deployment.file_versions:
        return
    what = f"the weights or the config in {deployment.checkpoint.model}"
    try:
        on_disk = await asyncio.wait_for(asyncio.to_thread(_fingerprint, deployment), _HASH_TIMEOUT_SECONDS)
    except TimeoutError:  # the thread goes on, and the hashes are cached
        raise RequestError(
            f"{what} have been written since the workers loaded them: use `shoal roll` to serve new ones or, if they "
            "are the same, try again when they have been hashed"
        ) from None
    except (OSError, ConfigError) as error:
        raise RequestError(f"{what} can no longer be read, so a new worker would not start: {error}") from None
    if on_disk != deployment.model.weights:
        raise RequestError(
            f"{what} have changed since the workers loaded them, so a new worker would give other answers: use "
            "`shoal roll` to serve the new ones"
        )


def _fingerprint(deployment: Deployment) -> bytes:
    checkpoint = deployment.checkpoint
    files = [] if deployment.config.load_format == "dummy" else checkpoint.weight_files()
    return model_fingerprint(read_json(checkpoint.folder() / "config.json"), fingerprint(files))
