"""Memory planning: how a worker divides its memory among weights, activations and the KV cache.

limits.py    the most requests and tokens in one step, which size the activations
layout.py    which layers form a cache group, and where each layer's bytes lie in a block
planner.py   what the weights and activations leave for the KV cache
pools.py     how many blocks each cache group gets of that
plan.py      the result, which `shoal plan` prints
host.py      how much host memory is free
"""
