"""What a trainer does to a running cluster: weight updates, pausing and sleep."""
