"""The paged KV cache's bookkeeping: blocks, hashes, tiers, eviction and events. It holds no tensors.

`kv_cache.py` is the way in. Only `Connector` is public.
"""

from shoal.cache.connector import Connector

__all__ = ["Connector"]
