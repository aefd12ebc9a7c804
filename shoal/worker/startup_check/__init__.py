"""The start-up check, by which a GPU worker proves its kernels and graphs before it serves.

    collectives.py tries NCCL on known values, with a time limit, before the weights load
    steps.py       runs a few small steps on the worker's own runner, and puts back what they changed
    calls.py       watches the ops during one of those steps, and lists each distinct op and shape
    ops.py         compares each of those with the reference, and in exact mode a row alone with that row in a batch
    reference.py   the reference ops on the model's own weights, a few rows at a time
    compare.py     the tolerances
    run.py         the order of the checks, and the error that stops the start

Ops get random inputs, and not the step's activations, so that an op is never blamed for the one before it.
"""
