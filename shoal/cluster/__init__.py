"""Many workers as one engine: placement, supervision, routing and event gathering, on Ray."""
