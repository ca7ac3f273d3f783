"""The store: entries in RAM, the tiers below it, and eviction. It knows nothing of clients' sockets, engines or torch.

store.py          the daemon's side of a lookup, a load and a store; start here
index.py          which entries are in RAM, with allocator.py for their space in the arena
eviction.py       the eviction order, quotas and expiry, for RAM and for the disk; adaptive.py is RAM's default
reserver.py       finds room in RAM for a store, and streams a prompt that is larger than RAM
loader.py         brings what RAM lacks up from the lower tiers, and chooses which of them to read
reader.py         the queries and reads of one lower tier, through its circuit breaker in breaker.py
writer.py         the write-behind to one lower tier, with backlog.py for what it puts off and codecs.py for records
drain.py          finishes the writes before a stop
pools.py          makes the sizes of the engines' pools and RAM add up
spill.py          makes the sizes of RAM and the disk add up
pacer.py          shares the event loop between long and short requests
tiers/            the lower tiers themselves
matching/         the text index, for blending
renewals.py       extends expiries on the lower tiers
selection.py      which entries a `list` or a `clear` means, among the columns of listing.py
miss_history.py   why entries left, for explaining misses
sizing.py         what a cache of another size would hit, for `kvloom status` and `kvloom simulate`
"""
