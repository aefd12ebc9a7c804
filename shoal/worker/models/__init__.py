"""Models, each written once over the op interface."""
