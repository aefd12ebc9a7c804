"""PagedKvCache, keys, tiers, eviction and events. Only `Connector` is public."""

from shoal.cache.connector import Connector

__all__ = ["Connector"]
