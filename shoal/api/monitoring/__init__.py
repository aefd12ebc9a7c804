"""Monitoring: Prometheus metrics, and the live page at /."""
