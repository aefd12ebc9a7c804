"""Weight quantisation. A format is one `QuantMethod`, and one entry in `config.py` for the configs that name it."""
