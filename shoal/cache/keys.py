"""Keys name a page by all that shaped its bytes, and are the same in every process."""

from array import array
from hashlib import sha256

TOKEN_BYTES = 4  # tokens are held as array("i"), and as its bytes


def digest(*fields: bytes) -> bytes:
    """Fields are length-delimited, so ("ab", "c") and ("a", "bc") differ."""
    return sha256(b"".join(len(field).to_bytes(8) + field for field in fields)).digest()


def page_key(parent: bytes, tokens: bytes) -> bytes:
    """`digest(parent, tokens)`, written out because it runs for every page."""
    return sha256(b"\0\0\0\0\0\0\0\x20" + parent + len(tokens).to_bytes(8) + tokens).digest()


def block_hash(key: bytes) -> int:
    """A key's name in events and in the router. A collision there costs a hit, never a wrong answer."""
    return int.from_bytes(key[:8])


class KeyChain:
    """A growing token sequence, and the key of each of its full pages."""

    def __init__(self, namespace: bytes, salt: str | None, tokens: "array[int]", tokens_per_block: int) -> None:
        self.tokens = tokens
        self.root = digest(b"root", namespace, (salt or "").encode())
        self._size = tokens_per_block
        self._keys: list[bytes] = []

    def keys(self) -> list[bytes]:
        keys, step = self._keys, self._size * TOKEN_BYTES
        if len(self.tokens) >= (len(keys) + 1) * self._size:
            key = self.parent(len(keys))
            fresh = self.tokens[len(keys) * self._size :].tobytes()
            for end in range(step, len(fresh) + 1, step):
                keys.append(key := page_key(key, fresh[end - step : end]))
        return keys

    def parent(self, index: int) -> bytes:
        return self._keys[index - 1] if index else self.root

    def page(self, index: int, end: int) -> bytes:
        """The tokens of a page, up to position `end`."""
        return self.tokens[index * self._size : min(end, (index + 1) * self._size)].tobytes()
