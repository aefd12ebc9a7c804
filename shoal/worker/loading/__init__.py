"""Loading: finds a checkpoint's files, and reads its weights into a model."""
