"""Embeddings in the front end: the checkpoint's pooling settings, and the path from inputs to vectors."""
