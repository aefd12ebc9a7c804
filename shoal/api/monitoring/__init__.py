"""What a running server shows of itself: Prometheus metrics and the live page."""
