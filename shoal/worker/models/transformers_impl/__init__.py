"""Runs a decoder that has no native family through transformers' own model code, on Shoal's paged attention.

select.py     chooses the implementation, and refuses by name what this one cannot run
config.py     the `ModelConfig`: the longest context, the cache specs and the sharding
trace.py      one token's pass through the model without weights, which shows its layers
attention.py  the attention function that transformers calls, and its paged form
layers.py     torch modules that put Shoal's matmuls in place of the model's
load.py       builds transformers' model from a weight source
model.py      the `Model`
check.py      the comparison with plain transformers at start

Only select.py and config.py are imported for a native model: transformers' model code takes seconds to import.
"""
