"""A private daemon. It reads its settings from stdin, and answers on stdout with one line."""

import logging
import sys

import msgspec

from kvloom.config import Settings
from kvloom.daemon.launch import READY, serve

if __name__ == "__main__":
    logging.basicConfig(format="kvloom daemon: %(message)s")
    settings = msgspec.json.decode(sys.stdin.buffer.read(), type=Settings)
    try:
        serve(settings, lambda: print(READY, flush=True), private=True)
    except ValueError as error:
        print(error, flush=True)
        sys.exit(2)
