"""The Ray actor around one worker's engine core."""
