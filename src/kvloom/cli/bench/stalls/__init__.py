"""`kvloom bench stalls`: how a large daemon starts, and the longest that its event loop stalls under each kind of work.

run.py starts the daemons, steps.py has the work, records.py fills the disk, and watched_daemon.py times the loop.
"""
