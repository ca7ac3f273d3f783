"""The side that runs in an engine's process: `Cache`, its connection to the daemon, and the copies of KV.

cache.py          `Cache`, one model's API; start here
cache_client.py   what the caches of one process share
lookup.py         a lookup, and matches.py that of a blend
transfer.py       a load and a store, and leased.py the loads that cannot fail
pages.py          the engine's paged KV cache
copy/             the copies, and copy_process/ the same in another process
rpc.py            the socket
telemetry.py      what is reported of each request
blobs.py          in place of `Cache`, for an engine that passes hashes
admin.py          an operator's commands
"""
