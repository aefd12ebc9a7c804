"""The draft model of speculative decoding: reading, loading and running it. `scheduling/` decides when it runs."""
