"""The daemon's side of the admin commands: `kvloom status`, `explain`, `list`, `clear`, `pin`, `quota` and the rest.

A command arrives over the socket or HTTP. `commands.py` parses it, `audit.py` logs it if it changes the cache, and
`service.py` calls its handler:

- `explain_commands.py`: `requests` and `explain`
- `entry_commands.py`: `list` and `clear`. The package `clear/` carries a clear out; its docstring has the steps.
- `move_commands.py`: `prefetch` and `move`
- `pin_commands.py`: `pin`, `unpin` and `pins`
- `quota_commands.py`: `quota` and `quotas`
- `probe.py`: the test of each tier for `kvloom doctor`

The handlers share `targets.py`, which turns a model's name or a prompt into keys, `tier_ops.py`, which does their slow
work off the event loop, `pins.py`, the pins in force, and `state.py`, the file that keeps pins and quotas.
"""
