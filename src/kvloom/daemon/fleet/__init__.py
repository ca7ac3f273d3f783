"""The fleet: daemons on several nodes that load KV from each other's RAM and disk.

A directory in Valkey or Redis hints at which node contains which entry. The node itself confirms that, and sends it.

- `member` ties the rest to one daemon.
- `directory` reads and writes the hints, and `announcer` keeps this node's up to date.
- `peers` loads from other nodes and `peer_server` serves them, over `peer_protocol`. `trust` says who is a peer.
- `text_matching` finds segments on other nodes, for blend.
- `routing` answers routers, through `kvloom coordinator`.
"""
