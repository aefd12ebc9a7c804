"""The `shoal` command line: `main` has the command group, and each command has a module by its subject.

Commands import torch, Ray, gRPC and other slow libraries inside their functions, after checking their settings. So
`shoal --help` is quick, and so is the message for a mistake.
"""
