"""Keys name a block by all that shaped its bytes, and are the same in every process."""

from array import array
from copy import copy
from hashlib import sha256
from typing import NamedTuple

TOKEN_BYTES = 4  # tokens are held as array("i"), and as its bytes


def digest(*fields: bytes) -> bytes:
    """Fields are length-delimited, so ("ab", "c") and ("a", "bc") differ."""
    return sha256(b"".join(len(field).to_bytes(8) + field for field in fields)).digest()


def hash_block(parent: bytes, tokens: bytes) -> bytes:
    """`digest(parent, tokens)`, written out because it runs for every block."""
    return sha256(b"\0\0\0\0\0\0\0\x20" + parent + len(tokens).to_bytes(8) + tokens).digest()


def short_hash(key: bytes) -> int:
    """A key's name in events and in the router. A collision there costs a hit, never a wrong answer."""
    return int.from_bytes(key[:8])


def shared_tokens(a: bytes, b: bytes) -> int:
    """With how many equal tokens the two start."""
    size = min(len(a), len(b))
    difference = int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])
    return (size - (difference.bit_length() + 7) // 8) // TOKEN_BYTES


class BlockMeta(NamedTuple):
    """All that an index knows of a block."""

    key: bytes
    parent: bytes
    root: bytes
    place: int
    tokens: bytes


class HashChain:
    """A growing token sequence, and the key of each of its full blocks."""

    def __init__(self, namespace: bytes, salt: str | None, tokens: "array[int]", tokens_per_block: int) -> None:
        self.tokens = tokens
        self.root = digest(b"root", namespace, (salt or "").encode())
        self.input: HashChain | None = None  # the encoder's, which these tokens answer
        self.approximate_from: int | None = None  # the first block that is not as computing it would give
        self.size = tokens_per_block
        self._keys: list[bytes] = []

    @classmethod
    def of_input(cls, namespace: bytes, salt: str | None, tokens: "array[int]", tokens_per_block: int) -> "HashChain":
        """An encoder looks both ways, so the root covers every token."""
        return cls(digest(namespace, tokens.tobytes()), salt, tokens, tokens_per_block)

    def answer(self, tokens: "array[int]") -> "HashChain":
        chain = HashChain(self.root, None, tokens, self.size)
        chain.input = self
        return chain

    def approximate(self, index: int) -> "HashChain":
        """The same tokens, under keys from that block on which no exact chain can arrive at."""
        chain = copy(self)
        chain.approximate_from, chain._keys = index, self.hashes()[:index]
        return chain

    def hashes(self) -> list[bytes]:
        keys, step = self._keys, self.size * TOKEN_BYTES
        if len(self.tokens) >= (len(keys) + 1) * self.size:
            key = self.parent(len(keys))
            fresh = self.tokens[len(keys) * self.size :].tobytes()
            for end in range(step, len(fresh) + 1, step):
                keys.append(key := hash_block(key, fresh[end - step : end]))
        return keys

    def hash_ending_at(self, end: int) -> bytes:
        """Of the block, full or not, whose last token is the one before position `end`."""
        keys, (index, rest) = self.hashes(), divmod(end, self.size)
        return hash_block(self.parent(index), self.block(index, end)) if rest else keys[index - 1]

    def all_hashes(self) -> list[bytes]:
        """With that of a last block which is not full."""
        return [*self.hashes()[: (len(self.tokens) - 1) // self.size], self.hash_ending_at(len(self.tokens))]

    def label(self, end: int) -> BlockMeta:
        place = (end - 1) // self.size
        return BlockMeta(self.hash_ending_at(end), self.parent(place), self.root, place, self.block(place, end))

    def parent(self, index: int) -> bytes:
        key = self._keys[index - 1] if index else self.root
        return digest(b"approximate", key) if index == self.approximate_from else key

    def block(self, index: int, end: int) -> bytes:
        """The tokens of a block, up to position `end`."""
        return self.tokens[index * self.size : min(end, (index + 1) * self.size)].tobytes()
