"""The front end and its interfaces: Python (`Engine`, `Client`), HTTP and gRPC.

Every interface uses the one request path in `frontend.py`:

    prompt -> InputProcessor -> RequestStream -> the cluster -> OutputProcessor -> deltas (`Choice`)
"""
