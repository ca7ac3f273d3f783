"""Keeps Python itself from stalling the daemon's event loop: its garbage collector, and its sharing of the GIL."""

import gc
import sys
import threading

# The loop gives up the GIL at each system call, and waits this long to get it back from a busy thread. Python's
# default is 5 ms.
SWITCH_SECONDS = 0.0005


class InterpreterTuner:
    """Tunes the interpreter if the daemon has the process to itself. An embedded daemon leaves its engine's alone."""

    def __init__(self) -> None:
        self._owns_process = False
        self._num_frozen_modules = 0

    def start(self) -> None:
        """Begin, on the daemon's thread, before it serves."""
        self._owns_process = threading.current_thread() is threading.main_thread()
        if self._owns_process:
            sys.setswitchinterval(SWITCH_SECONDS)
        self.tick()

    def tick(self) -> None:
        """Hide from the garbage collector what imports have made, which is most of the objects that it would visit.

        That hides all other objects of this moment too, and a cycle among those is never freed. So it is done only
        after an import, such as that of numba for the first blend, and there are only so many.
        """
        if self._owns_process and len(sys.modules) > self._num_frozen_modules:
            self._num_frozen_modules = len(sys.modules)
            gc.collect()
            gc.freeze()
