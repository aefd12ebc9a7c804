"""Execution: runs a scheduled step on the device."""
