"""Memory planning: the layout of a KV block, and the size of each pool."""
