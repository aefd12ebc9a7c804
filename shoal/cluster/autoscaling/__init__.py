"""Autoscaling: the policy that chooses the number of workers, and the loop that applies it to a worker pool."""
