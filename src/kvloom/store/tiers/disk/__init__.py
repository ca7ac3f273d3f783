"""The disk tier: one record a file, at a path that follows from its key, in one of the tier's directories.

    tier.py            what the store calls; start here
    directory.py       one directory's files; direct_io.py moves their bytes
    directory_set.py   which directories work; calls.py has their threads, and roster.py the clears that they missed
    index.py           what the tier knows of its records, in the rows of record_table.py; scan.py fills it
    space.py           the size, the quotas, and where a record goes; eviction.py chooses what leaves

Invariant: a file gets its name only when it is whole, and is verified on every read. So the files are the only
truth. The index in memory serves bounds, expiry and listings alone, and a scan rebuilds it.
"""

from kvloom.store.tiers.disk.tier import DiskTier

__all__ = ["DiskTier"]
