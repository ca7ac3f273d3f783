"""Tunes the daemon's process: Python's garbage collector and GIL, which could stall the event loop, and the C heap."""

import gc
import sys
import threading
import time

from kvloom.core import host
from kvloom.core.threads import ThreadPool

# The loop gives up the GIL at each system call, and waits this long to get it back from a busy thread. Python's
# default is 5 ms.
SWITCH_SECONDS = 0.0005
TRIM_SECONDS = 5.0


class InterpreterTuner:
    """Tunes the interpreter if the daemon has the process to itself. An embedded daemon leaves its engine's alone."""

    def __init__(self) -> None:
        self._owns_process = False
        self._num_frozen_modules = 0
        self._trim_thread = ThreadPool("trim", 1)
        self._next_trim_at = 0.0

    def start(self) -> None:
        """Set the GIL's interval and the single heap. Call it on the daemon's thread, before it starts others."""
        self._owns_process = threading.current_thread() is threading.main_thread()
        if self._owns_process:
            sys.setswitchinterval(SWITCH_SECONDS)
            host.use_one_heap()
            self._trim_thread.start()

    def tick(self) -> None:
        """Freeze any new imports, and trim the heap every `TRIM_SECONDS`."""
        if self._owns_process:
            self._freeze_imports()
            self._trim_heap()

    def _trim_heap(self) -> None:
        """Give back free memory now and then. Otherwise the heap stays at the largest that it has been."""
        now = time.monotonic()
        if now >= self._next_trim_at:
            self._next_trim_at = now + TRIM_SECONDS
            self._trim_thread.submit(host.release_free_memory)

    def _freeze_imports(self) -> None:
        """Hide from the garbage collector what imports have made, which is most of the objects that it would visit.

        That hides all other objects of this moment too, and a cycle among those is never freed. So it is done only
        after an import, such as that of numba for the first blend, and there are only so many.
        """
        if len(sys.modules) > self._num_frozen_modules:
            self._num_frozen_modules = len(sys.modules)
            gc.collect()
            gc.freeze()
