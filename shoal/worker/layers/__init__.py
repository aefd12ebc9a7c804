"""The layers from which models are built. Each knows its weights' names, how they are sharded, and its collectives.

A layer is constructed without reading any weights, and writes its result into an `out` tensor that its caller owns.
In one process its forward pass calls nothing but `Ops`, so that a step can be captured once and replayed.
"""
