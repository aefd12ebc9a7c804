"""The KV cache's bookkeeping: keys, pages, tiers, eviction and events. It never touches a tensor."""
