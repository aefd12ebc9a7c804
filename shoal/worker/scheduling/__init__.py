"""Scheduling: decides which tokens of which requests each step computes. It imports no torch."""
