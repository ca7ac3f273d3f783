"""Which of kvloom's source files a piece of work enters, on any thread."""

import sys
import threading
import time
from pathlib import Path

import kvloom

SOURCE = f"{Path(kvloom.__file__).parent}/"
HOUSEKEEPING_SECONDS = 1.5  # longer than the period of the daemon's timers


class CallTrace:
    """Traces this thread, and every thread that starts while it is installed."""

    def __init__(self):
        self._files = set()

    def install(self):
        threading.setprofile(self._on_event)
        sys.setprofile(self._on_event)

    def uninstall(self):
        threading.setprofile(None)
        sys.setprofile(None)

    def files_of(self, work, repeats=5):
        """Return the files that every `work(number)` enters, and those with the daemon's timers added.

        A timer fires during some of the repeats and not during others, which tells it from the work.
        """
        work(0)  # the first also imports and compiles
        runs = []
        for number in range(1, repeats + 1):
            self._files = set()
            work(number)
            runs.append(self._files.copy())
        time.sleep(HOUSEKEEPING_SECONDS)
        return sorted(set.intersection(*runs)), sorted(self._files.union(*runs))

    def _on_event(self, frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(SOURCE):
            self._files.add(frame.f_code.co_filename.removeprefix(SOURCE))
