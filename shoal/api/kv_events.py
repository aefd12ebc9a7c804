"""KV events as readers see them."""

from array import array
from typing import Any

from shoal.cache.events import Change, Created, Event, Removed, Stored
from shoal.cluster.messages import Gathered


def _difference(values: tuple[int, int]) -> dict[str, int] | None:
    return {"old_value": values[0], "new_value": values[1]} if values[0] != values[1] else None


def _data(change: Change) -> dict[str, Any]:
    if isinstance(change, Created):
        return {"type": "created", "num_blocks_per_cache_level": change.num_blocks_per_cache_level}
    if isinstance(change, Stored):
        blocks = [block._asdict() | {"tokens": array("i", block.tokens).tolist()} for block in change.blocks]
        return {
            "type": "stored",
            "parent_hash": change.parent_hash,
            "blocks": blocks,
            "approximate": change.approximate,
        }
    if isinstance(change, Removed):
        return {"type": "removed", "block_hashes": change.block_hashes}
    return {
        "type": "updated",
        "block_hash": change.block_hash,
        "cache_level": _difference(change.cache_level),
        "priority": _difference(change.priority),
    }


def event_to_dict(entry: Gathered, event: Event) -> dict[str, Any]:
    return {
        "event_id": event.event_id,
        "attention_dp_rank": entry.rank,
        "epoch": entry.epoch,
        "window_size": event.window_size,
        "batch": entry.batch,
        "snapshot": entry.events.snapshot,
        "data": _data(event.change),
    }
