"""Following a server's KV events, as an outside reader would."""

from collections import Counter
from contextlib import closing

from tests.processes import fresh_status, wait_for, wait_until_idle


class Mirror:
    """A copy of every worker's block index, rebuilt from KV events. `ranks[rank][block hash]` is the block's tier."""

    def __init__(self, events):
        self.events, self.ranks, self.kinds, self.last_ids = events, {}, Counter(), {}

    def read(self):
        """Check and apply the next event, and return it."""
        event = next(self.events)
        data, rank = event["data"], event["attention_dp_rank"]
        assert event["snapshot"] or event["event_id"] == self.last_ids[rank] + 1
        self.last_ids[rank] = event["event_id"]
        self.kinds[data["type"]] += 1
        if data["type"] == "created":
            self.ranks[rank] = {}
        elif data["type"] == "stored":
            assert data["parent_hash"] in {None, *self.ranks[rank]}
            self.ranks[rank] |= {block["block_hash"]: block["cache_level"] for block in data["blocks"]}
        elif data["type"] == "removed":
            for block in data["block_hashes"]:
                del self.ranks[rank][block]
        elif data["cache_level"]:
            assert self.ranks[rank][data["block_hash"]] == data["cache_level"]["old_value"]
            self.ranks[rank][data["block_hash"]] = data["cache_level"]["new_value"]
        return event

    def catch_up(self, client):
        """Wait until the server is idle, and read until each rank has as many blocks as its status says."""
        wait_until_idle(client)
        sizes = {worker["rank"]: worker["cache"]["cached_num_blocks"] for worker in fresh_status(client)["workers"]}
        while {rank: len(blocks) for rank, blocks in self.ranks.items()} != sizes:
            self.read()
        return self


def assert_index_is_true(client):
    """Check that the controller has indexed as many blocks as the workers' own snapshots hold."""
    with closing(client.events()) as events:
        blocks = {block for held in Mirror(events).catch_up(client).ranks.values() for block in held}
    wait_for(lambda: client.status()["controller"]["indexed_blocks"] == len(blocks))
