"""The doors: command line, Python, gRPC and HTTP. All lead to one request path, the frontend."""
