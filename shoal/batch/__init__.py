"""`shoal batch`: OpenAI batch files, run so that a job may be killed at any moment and started again."""
