"""Supervision: keeps the workers running, and moves requests off those that fail."""
