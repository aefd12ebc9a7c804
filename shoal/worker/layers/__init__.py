"""The layers from which models are built."""
