"""KV transfer: moves blocks between this worker and its peers or its external store."""
