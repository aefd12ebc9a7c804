"""`WeightSender`: the trainer's side of a weight broadcast. It needs torch, but not Ray."""

import json
import os
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from shoal.config import ServerConfig
from shoal.errors import AccessError, ConfigError, EngineError, RequestError
from shoal.training import UpdateParams
from shoal.worker.loading.tensor_bytes import NamedTensors, TensorSpec, flat_bytes, in_buckets, named_pairs

if TYPE_CHECKING:
    from torch import Tensor

    from shoal.worker.distributed.weight_broadcast import BroadcastGroup

T = TypeVar("T")

_ERRORS_BY_STATUS = {400: RequestError, 401: AccessError, 403: AccessError}


def _in_thread(call: Callable[[], T]) -> Future[T]:
    """Start a call that waits for the server. It is on a daemon thread, since it cannot be cancelled."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="shoal-weight-sender", daemon=True).start()
    return result


class WeightSender:
    """Broadcasts a trainer's weights to `shoal serve --enable-weight-updates`, through torch.distributed.

        sender = WeightSender("http://127.0.0.1:8000", api_key=admin_key)
        sender.send(model.state_dict(), version=step)

    Its process group is its own, so the trainer's default group is not affected. Use it from one thread of one rank.

    Args:
        url: The server's HTTP address.
        api_key: The server's admin key. The default is the environment variable SHOAL_ADMIN_KEY.
        backend: "gloo" sends from host memory. "nccl" sends from the current GPU, which must not be a worker's.
        timeout: The seconds to wait for the server in a collective.
    """

    def __init__(self, url: str, *, api_key: str | None = None, backend: str = "gloo", timeout: float = 300) -> None:
        if backend not in ("gloo", "nccl"):
            raise ConfigError(f"backend must be gloo or nccl, not {backend!r:.80}")
        if (parts := urlsplit(url)).scheme not in ("http", "https") or not parts.hostname:
            raise ConfigError(f"url must be an address such as http://127.0.0.1:8000, not {url!r:.80}")
        key = ServerConfig(admin_key=api_key or os.environ.get("SHOAL_ADMIN_KEY") or None).admin_key
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._url = url.rstrip("/")
        self._host = parts.hostname
        self._backend = backend
        self._timeout = timeout
        self._group: BroadcastGroup | None = None

    def send(self, tensors: NamedTensors, *, version: str | int | None = None, mode: str = "wait") -> str:
        """Update the server's weights, and return their version. See `Engine.update_weights`.

        It joins the server on the first call, and again after a call that failed.
        """
        params = UpdateParams.from_dict({"version": version, "mode": mode})
        group, self._group = self._group or self._join(), None
        self._request("/start_weight_update", {})
        # Each tensor is copied at once, since a generator may reuse its memory for the next.
        copies = (
            (TensorSpec.of(name, x), flat_bytes(x).to(group.device, copy=True)) for name, x in named_pairs(tensors)
        )
        for bucket in in_buckets(copies, lambda each: each[0].nbytes):
            self._send_bucket(group, bucket)
        self._group = group
        return str(self._request("/finish_weight_update", asdict(params))["weight_version"])

    def _join(self) -> "BroadcastGroup":
        from shoal.worker.distributed.weight_broadcast import BroadcastGroup, device_for, host_store, local_address

        size, address = 1 + self._request("/get_world_size")["world_size"], local_address(self._host)
        store = host_store(address, self._timeout)
        info = {"master_address": address, "master_port": store.port, "rank_offset": 1, "world_size": size}
        joining = _in_thread(partial(BroadcastGroup, store, 0, size, device_for(self._backend), self._timeout))
        self._request("/init_weight_transfer_engine", {"init_info": info | {"backend": self._backend}})
        return joining.result()

    def _send_bucket(self, group: "BroadcastGroup", bucket: Sequence[tuple[TensorSpec, "Tensor"]]) -> None:
        """Announce tensors while broadcasting them. If the server refuses, its reason is raised."""
        names, dtype_names, shapes = zip(*(spec for spec, _ in bucket), strict=True)
        sending = _in_thread(partial(group.broadcast, [data for _, data in bucket]))
        self._request(
            "/update_weights", {"update_info": {"names": names, "dtype_names": dtype_names, "shapes": shapes}}
        )
        sending.result()

    def _request(self, path: str, body: object = None) -> Any:
        """POST a JSON body, or GET without one. An update may wait for long requests, so there is no time limit."""
        data = None if body is None else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(urllib.request.Request(self._url + path, data, self._headers)) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            if error.code == 404:
                raise RequestError(f"{self._url} has no {path}: start it with --enable-weight-updates") from None
            is_json = error.headers.get_content_type() == "application/json"
            message = json.load(error)["error"]["message"] if is_json else str(error)
            raise _ERRORS_BY_STATUS.get(error.code, EngineError)(message) from None
        except OSError as error:
            raise EngineError(f"no answer from Shoal's HTTP port at {self._url}: {error}") from None
