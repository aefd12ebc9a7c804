"""Cache-aware routing: the controller actor, its router, and its index of every worker's blocks."""
