"""Models: the interface that the runner calls, the decoder and T5 stacks, and the registry of supported families."""
