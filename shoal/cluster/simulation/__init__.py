"""`shoal simulate`: replays a trace through the real router and caches."""
