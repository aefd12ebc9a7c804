"""The public form of KV events: the dicts that `Engine.events`, `Client.events` and `shoal events` give."""

from array import array
from typing import Any

from shoal.cache.events import Change, Created, Event, Removed, Stored
from shoal.cluster.messages import GatheredEvents


def _difference(values: tuple[int, int]) -> dict[str, int] | None:
    """An (old, new) pair in its public form, or None if the value did not change."""
    return {"old_value": values[0], "new_value": values[1]} if values[0] != values[1] else None


def _change_to_dict(change: Change) -> dict[str, Any]:
    if isinstance(change, Created):
        return {"type": "created", "num_blocks_per_cache_level": change.num_blocks_per_cache_level}
    if isinstance(change, Stored):
        blocks = [block._asdict() | {"tokens": array("i", block.tokens).tolist()} for block in change.blocks]
        return {
            "type": "stored",
            "parent_hash": change.parent_hash,
            "blocks": blocks,
            "approximate": change.approximate,
            "lora_name": change.lora_name,
        }
    if isinstance(change, Removed):
        return {"type": "removed", "block_hashes": change.block_hashes}
    return {
        "type": "updated",
        "block_hash": change.block_hash,
        "cache_level": _difference(change.cache_level),
        "priority": _difference(change.priority),
    }


def event_to_dict(gathered: GatheredEvents, event: Event) -> dict[str, Any]:
    """One event of `gathered`, in its public form."""
    return {
        "event_id": event.event_id,
        "attention_dp_rank": gathered.rank,
        "epoch": gathered.epoch,
        "window_size": event.window_size,
        "batch": gathered.batch,
        "snapshot": gathered.events.snapshot,
        "data": _change_to_dict(event.change),
    }
