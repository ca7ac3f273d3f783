"""The daemon: the one owner of a store, which it serves on a Unix socket. It never imports torch.

- `launch` starts a daemon, `server` runs it, and `session` answers one client.
- `interpreter` keeps the garbage collector and the GIL from stalling the event loop.
- `requests` keeps what engines report, and works out why a request missed. `trace_recorder` writes a trace.
- `routes` and `metrics` are the HTTP API, which `http` serves. `admin/` carries out its commands.
- `fleet/` shares KV with other nodes, and `coordinator` tells routers which node has a prompt.
"""
