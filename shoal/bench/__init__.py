"""`shoal bench`: a load generator that measures the latency and throughput of any OpenAI-compatible server."""
