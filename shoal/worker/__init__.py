"""One worker's engine, without Ray. `core.py` is the way in, and `build.py` puts its parts together."""
