"""A ZeroMQ subscriber that follows the rules of llm-d's, as read in its pkg/kvevents.

- It has one port for a server, and ignores the rank in a message.
- It knows a block by its model or adapter, its extra keys, and all tokens up to its end. It skips the blocks whose
  parent's hash it does not know, and ignores a removal while it has counted more stores of that hash than removals.
- With a replay endpoint, it asks for a replay on connecting, after a gap, and when the sequence number goes back.
- A replay must start at the number asked for, and skip none. Otherwise it drops its index, and asks for no other replay
  for 30 s or until the number goes back. No test lasts that long.
"""

from collections import Counter

import msgpack
import zmq


class LlmdSubscriber:
    """`index` has (a block's key, its medium) for each block that llm-d would count on."""

    def __init__(self, context, port, replay_port=None):
        self.index = set()
        self.num_live = self.num_orphans = self.num_restarts = self.num_rejected_replays = 0
        self._context, self._replay_port = context, replay_port
        self._keys, self._num_stores = {}, Counter()
        self._applied = self._last_live = -1
        self._may_replay = True
        self.socket = context.socket(zmq.SUB)
        self.socket.subscribe(b"kv@")
        self.socket.connect(f"tcp://127.0.0.1:{port}")

    async def read_until(self, condition):
        if self._replay_port and self._applied == self._last_live == -1:
            await self._replay()
        while not condition():
            await self.read()

    async def read(self):
        topic, number, payload = await self.socket.recv_multipart()
        self.num_live += 1
        if not self._replay_port:
            return self._apply(topic, payload)
        number = int.from_bytes(number)
        if number < self._last_live:
            self.num_restarts += 1
            self._forget(may_replay=True)
            await self._replay()
        elif number > self._applied + 1 and self._may_replay:
            await self._replay()
        self._last_live = number
        if number == self._applied + 1:
            self._applied = number
            self._apply(topic, payload)

    def _forget(self, may_replay):
        self.index, self._keys, self._num_stores = set(), {}, Counter()
        self._applied, self._may_replay = -1, may_replay

    async def _replay(self):
        start, messages = self._applied + 1, []
        with self._context.socket(zmq.DEALER) as socket:
            socket.connect(f"tcp://127.0.0.1:{self._replay_port}")
            await socket.send_multipart([b"", start.to_bytes(8)])
            while (frames := await socket.recv_multipart())[3]:
                messages.append(frames[1:])
        numbers = [int.from_bytes(number) for _, number, _ in messages]
        if numbers != list(range(start, start + len(numbers))) or (start and not numbers):
            self.num_rejected_replays += 1
            return self._forget(may_replay=False)
        self._applied += len(numbers)
        for topic, _, payload in messages:
            self._apply(topic, payload)

    def _apply(self, topic, payload):
        _, _, model = topic.decode().split("@")
        for event in msgpack.unpackb(payload)[1]:
            if event["type"] == "AllBlocksCleared":
                self.index, self._keys, self._num_stores = set(), {}, Counter()
            elif event["type"] == "BlockStored":
                self._store(model, event)
            else:
                for block_hash in event["block_hashes"]:
                    self._num_stores -= Counter([(block_hash, event["medium"])])
                    if not self._num_stores[block_hash, event["medium"]]:
                        self.index.discard((self._keys.get(block_hash), event["medium"]))

    def _store(self, model, event):
        parent, size, hashes = event["parent_block_hash"], event["block_size"], event["block_hashes"]
        if parent is not None and parent not in self._keys:
            self.num_orphans += 1
            return
        key = (event["lora_name"] or model,) if parent is None else self._keys[parent]
        for i, (block_hash, extra) in enumerate(
            zip(hashes, event.get("extra_keys", [None] * len(hashes)), strict=True)
        ):
            extra = (extra or [])[1 if extra and extra[0] == event["lora_name"] else 0 :]
            key = self._keys[block_hash] = (*key, *extra, *event["token_ids"][i * size : (i + 1) * size])
            self._num_stores[block_hash, event["medium"]] += 1
            self.index.add((key, event["medium"]))
