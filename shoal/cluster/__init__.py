"""Many workers as one engine, on Ray.

    supervisor's process                       Ray actors
      RequestTracker --- where to run? ---->   Controller (router, index of every worker's blocks)
          |     ^                                  ^
          |     |                                  | KV events and load
          |     +------- outputs -----------   WorkerActor, one for each shard of each worker
          +------------- requests ---------->
      Supervisor: starts, watches and replaces all of the actors

A worker is one attention-DP rank, and a shard is one of its tensor-parallel processes. An epoch counts restarts.
The supervisor's process is the front end's too, unless there are several front ends: see `remote`.
"""
