"""Carries out a clear on every tier of every daemon that shares a disk, a remote tier or a fleet with this one.

Deleting the entries once would not do. Another daemon may have a copy in RAM and write it back, a load may be under
way, or a stopped daemon may come back with its disk. So all copies go first, and the shared records go last.

A *place* is a disk tier, a remote tier or a fleet's directory. Each place has a log of clears (`log.py`), and daemons
talk only through those logs. The daemon that got the command is the *leader* of that clear. The others are *followers*.

The steps, which `ClearCoordinator._run_steps` in `coordinator.py` runs in this order:

1. The leader stops loading the selected entries (`Store.being_cleared`). It removes them from its RAM and its disk, and
   undoes their loads and writes that are under way (`sweeper.py`).
2. The leader publishes the clear as BEGUN in the log of each of its places, and waits for the followers
   (`broadcast.py`). Each follower finds the clear at its next poll (`follower.py`) and does step 1. If it has places
   that the clear has not reached, it leads a clear of its own there. It waits for its running writes, and reports.
3. No daemon can write the entries back now, so the leader deletes them from the remote tiers (`sweeper.py`). It then
   sweeps its RAM and disk again, as the remote tiers may have shown more entries that go on from a cleared prompt.
4. The leader publishes the clear as FINISHED, and waits again. Each follower sweeps its RAM and disk once more, loads
   again, and reports.
5. The leader names the daemons that are silent and the disks whose daemons are stopped (`broadcast.py`), and loads
   again.

Step 3 relies on step 2 having reached every daemon. So step 2 lasts a few seconds if the log has just been lost, for
all daemons to list themselves again. And if one first answers in step 4, the leader runs all the steps again.

A daemon that was away catches up in `follower.py`. After a restart, it reads no record from its disk until it has
applied the clears that it missed, unless the log is down. After a pause, it reads a place's log before it writes there.

Invariants:
- Whatever is not known to be gone is named in `ClearSweep.leftovers`, which the command returns as `failed`.
- What is stored after step 4 stays.
"""
