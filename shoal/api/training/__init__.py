"""A trainer's calls on each interface: Python, gRPC, HTTP, and the sender of a broadcast."""
