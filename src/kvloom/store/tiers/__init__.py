"""The tiers below RAM.

    tier.py            what the store asks of any tier
    disk/              this machine's disk
    remote.py          any tier on another machine, on top of a `Backend`
    backend.py         `Backend`, the few methods of one kind of remote store; start here to add one
    schemes.py         which backend each URL gets: Redis, an object store, a shared directory or a plugin

`folder.py` and `mounts.py` serve the two tiers that are directories. `size_limit.py`, `reaper.py` and `markers.py`
remove the records that are too many or have expired.
"""
