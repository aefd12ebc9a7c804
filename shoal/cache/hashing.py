"""Block hashes for prefix caching. A hash covers everything that shaped a block's bytes, and is equal in every process.

    root     = digest(namespace, cache salt, LoRA adapter if any)   the namespace covers the weights and the arithmetic
    hash[0]  = digest(root, tokens of block 0)
    hash[i]  = digest(hash[i - 1], tokens of block i)

The disk tier finds blocks by these hashes, so they are part of its stored format.
"""

from array import array
from copy import copy
from functools import lru_cache
from hashlib import sha256
from struct import iter_unpack
from typing import NamedTuple

from shoal.request import LoraRef

TOKEN_BYTES = 4  # token ids are held as array("i"), and as its bytes
HASH_BYTES = 32
_BLOCK_STATE = sha256(HASH_BYTES.to_bytes(8))  # has a parent hash's length. Copying it is faster than a new state.


def digest(*fields: bytes) -> bytes:
    """Return the SHA-256 of the fields. They are length-delimited, so ("ab", "c") and ("a", "bc") differ."""
    return sha256(b"".join(len(field).to_bytes(8) + field for field in fields)).digest()


def hash_blocks(parent_hash: bytes, tokens: bytes, block_bytes: int) -> list[bytes]:
    """Return the hashes of the full blocks in `tokens`. Each is `digest(its parent's hash, its tokens)`, inlined."""
    hashes, length, new_state = [], block_bytes.to_bytes(8), _BLOCK_STATE.copy
    for (block,) in iter_unpack(f"{block_bytes}s", tokens[: len(tokens) - len(tokens) % block_bytes]):
        (state := new_state()).update(length.join((parent_hash, block)))
        hashes.append(parent_hash := state.digest())
    return hashes


def hash_block(parent_hash: bytes, tokens: bytes) -> bytes:
    """Return the hash of one block, which may be partly filled."""
    return digest(parent_hash, tokens)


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


def _join_hashes(parent_hash: bytes, tokens: bytes, block_bytes: int) -> bytes:
    return b"".join(hash_blocks(parent_hash, tokens, block_bytes))


class RecentHashes:
    """`hash_blocks`, joined, with a cache of the latest pieces of prompts. System prompts and turns come again."""

    _PIECE_BYTES = 1024 * TOKEN_BYTES
    _MAX_PIECES = 2048  # about 11 MB, with blocks of 32 tokens

    def __init__(self) -> None:
        self._hash_piece = lru_cache(self._MAX_PIECES)(_join_hashes)

    def __call__(self, parent_hash: bytes, tokens: bytes, block_bytes: int) -> bytes:
        pieces, size = [], max(self._PIECE_BYTES // block_bytes, 1) * block_bytes
        whole = len(tokens) - len(tokens) % size
        for start in range(0, whole, size):
            pieces.append(self._hash_piece(parent_hash, tokens[start : start + size], block_bytes))
            parent_hash = pieces[-1][-HASH_BYTES:]
        return b"".join(pieces + hash_blocks(parent_hash, tokens[whole:], block_bytes))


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
        hashes, size = self._hashes, self.tokens_per_block
        if len(self.tokens) >= (len(hashes) + 1) * size:
            unhashed = self.tokens[len(hashes) * size :].tobytes()
            hashes += hash_blocks(self.parent_hash(len(hashes)), unhashed, size * TOKEN_BYTES)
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
