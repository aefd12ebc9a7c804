"""Supervision: keeps workers alive, and moves their requests when they fail."""
