"""The process of an engine's private daemon, which `launch` starts.

It reads its settings from stdin, as JSON. It then prints one line: `READY`, or why it refuses the settings.
"""

import logging
import sys

import msgspec

from kvloom.config import Settings
from kvloom.daemon.launch import READY, serve

if __name__ == "__main__":
    logging.basicConfig(format="kvloom daemon: %(message)s")
    settings = msgspec.json.decode(sys.stdin.buffer.read(), type=Settings)
    try:
        serve(settings, on_ready=lambda: print(READY, flush=True), private=True)
    except ValueError as error:
        print(error, flush=True)
        sys.exit(2)
