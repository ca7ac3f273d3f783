"""`kvloom simulate`: replays a trace of requests through the daemon's own index and eviction policies, with no KV.

formats.py reads files into a `Trace`, with recorded.py for a daemon's own and conversations.py for coding agents'.
replay.py and blend_replay.py give its hit rates at one capacity, and sweep.py repeats that over a range of capacities.
"""
