"""One module for each model family, with a list `FAMILIES`. No other code tells one `model_type` from another.

docs/add-a-model.md says how to write one.
"""
