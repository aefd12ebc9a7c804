"""The HTTP and gRPC servers of `shoal serve`."""
