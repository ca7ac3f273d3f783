"""The soak test: clients check every byte that they load while their daemons and tiers fail. See docs/soak.md.

run.py has the phases of a run, rig.py the processes, and faults.py what goes wrong with them. client.py, deleter.py and
long_prompts.py make the requests, the last two on a thread of tenant.py. Any of them records a broken promise as a
*complaint*, on the board of board.py.
level.py is a test of its own on the same rig, of the daemon's memory.
"""
