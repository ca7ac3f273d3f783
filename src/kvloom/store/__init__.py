"""The store: entries in RAM, the tiers below it, and eviction. It knows nothing of sockets, engines or torch.

Start at `store.py`, which has the lookup, read and reserve paths.
"""
