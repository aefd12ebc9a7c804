"""One model over several processes. The model files know nothing of it: they are given a smaller shape."""
