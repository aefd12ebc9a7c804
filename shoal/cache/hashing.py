"""Block hashes for prefix caching. A hash covers everything that shaped a block's bytes, and is equal in every process.

    root     = digest(namespace, cache salt, LoRA adapter if any)   the namespace covers the weights and the arithmetic
    hash[0]  = digest(root, tokens of block 0)
    hash[i]  = digest(hash[i - 1], tokens of block i)

The disk tier finds blocks by these hashes, so they are part of its stored format.
"""

from array import array
from copy import copy
from hashlib import sha256
from typing import NamedTuple

from shoal.request import LoraRef

TOKEN_BYTES = 4  # token ids are held as array("i"), and as its bytes


def digest(*fields: bytes) -> bytes:
    """Return the SHA-256 of the fields. They are length-delimited, so ("ab", "c") and ("a", "bc") differ."""
    return sha256(b"".join(len(field).to_bytes(8) + field for field in fields)).digest()


def hash_block(parent_hash: bytes, tokens: bytes) -> bytes:
    """Return a block's hash. It is `digest(parent_hash, tokens)`, inlined because it runs for every block."""
    return sha256(b"\0\0\0\0\0\0\0\x20" + parent_hash + len(tokens).to_bytes(8) + tokens).digest()


def short_hash(block_hash: bytes) -> int:
    """Return the 64 bits that name a block in KV events and in the router.

    Workers compare whole hashes, so a collision here costs a cache hit, never a wrong answer.
    """
    return int.from_bytes(block_hash[:8])


def common_prefix_length(a: bytes, b: bytes) -> int:
    """Return the number of leading tokens that two token strings have in common."""
    size = min(len(a), len(b))
    difference = int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])
    return (size - (difference.bit_length() + 7) // 8) // TOKEN_BYTES


class BlockMeta(NamedTuple):
    """A block's identity without its content: what another worker needs in order to add it to its own prefix tree."""

    hash: bytes
    parent_hash: bytes
    root_hash: bytes
    block_index: int  # within its sequence
    tokens: bytes
    lora_name: str | None = None
    cache_salt: str | None = None


class HashChain:
    """A sequence's tokens and the hashes of its blocks. Append to `tokens`, and the hashes follow on demand."""

    def __init__(
        self,
        namespace: bytes,
        salt: str | None,
        tokens: "array[int]",
        tokens_per_block: int,
        lora: LoraRef | None = None,
    ) -> None:
        self.tokens = tokens
        self.tokens_per_block = tokens_per_block
        self.root_hash = digest(b"root", namespace, (salt or "").encode(), *([lora.key] if lora else []))
        self.lora_name = lora.name if lora else None  # for KV events: outside routers compute hashes of their own
        self.cache_salt = salt  # likewise
        self.encoder_input: HashChain | None = None  # for an encoder-decoder model, whose decoder's tokens these are
        self.first_approximate_block: int | None = None  # see `approximate_from`
        self._hashes: list[bytes] = []

    @classmethod
    def for_encoder_input(
        cls,
        namespace: bytes,
        salt: str | None,
        tokens: "array[int]",
        tokens_per_block: int,
        lora: LoraRef | None = None,
    ) -> "HashChain":
        """Return the chain of an encoder's input. An encoder attends in both directions, so the root covers it all."""
        return cls(digest(namespace, tokens.tobytes()), salt, tokens, tokens_per_block, lora)

    def for_decoder(self, tokens: "array[int]") -> "HashChain":
        """Return the chain of the decoder tokens that attend to this encoder input."""
        chain = HashChain(self.root_hash, None, tokens, self.tokens_per_block)
        chain.encoder_input, chain.lora_name, chain.cache_salt = self, self.lora_name, self.cache_salt
        return chain

    def approximate_from(self, block_index: int) -> "HashChain":
        """Return a chain of the same tokens whose blocks are approximate from that index on (see `runs.py`).

        Those blocks get hashes of their own, so an ordinary prefix match can never hit them.
        """
        chain = copy(self)
        chain.first_approximate_block, chain._hashes = block_index, self.hashes()[:block_index]
        return chain

    def hashes(self) -> list[bytes]:
        """Return the hashes of the full blocks."""
        hashes, step = self._hashes, self.tokens_per_block * TOKEN_BYTES
        if len(self.tokens) >= (len(hashes) + 1) * self.tokens_per_block:
            last = self.parent_hash(len(hashes))
            unhashed = self.tokens[len(hashes) * self.tokens_per_block :].tobytes()
            for end in range(step, len(unhashed) + 1, step):
                hashes.append(last := hash_block(last, unhashed[end - step : end]))
        return hashes

    def all_hashes(self) -> list[bytes]:
        """Return the hashes of all blocks, including a last one that is not full."""
        length = len(self.tokens)
        return [*self.hashes()[: (length - 1) // self.tokens_per_block], self.hash_ending_at(length)]

    def hash_ending_at(self, end: int) -> bytes:
        """Return the hash of the block, full or partial, whose last token is at position `end - 1`."""
        hashes, (index, rest) = self.hashes(), divmod(end, self.tokens_per_block)
        return hash_block(self.parent_hash(index), self.block_tokens(index, end)) if rest else hashes[index - 1]

    def meta_ending_at(self, end: int) -> BlockMeta:
        """Return the identity of the block, full or partial, whose last token is at position `end - 1`."""
        index = (end - 1) // self.tokens_per_block
        block_hash, tokens = self.hash_ending_at(end), self.block_tokens(index, end)
        parent_hash = self.parent_hash(index)
        return BlockMeta(block_hash, parent_hash, self.root_hash, index, tokens, self.lora_name, self.cache_salt)

    def parent_hash(self, block_index: int) -> bytes:
        """Return the hash that precedes a block. `hashes` must have been computed that far."""
        parent = self._hashes[block_index - 1] if block_index else self.root_hash
        return digest(b"approximate", parent) if block_index == self.first_approximate_block else parent

    def block_tokens(self, block_index: int, end: int) -> bytes:
        """Return a block's tokens, leaving out any from position `end` on."""
        start = block_index * self.tokens_per_block
        return self.tokens[start : min(end, start + self.tokens_per_block)].tobytes()
