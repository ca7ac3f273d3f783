"""A copier. It listens at the path that it is given, and ends when its engine closes its stdin, or dies."""

import logging
import os
import socket
import sys
import threading

from kvloom.client.copy.copier import Copier
from kvloom.client.copy_process.server import Server
from kvloom.core import host
from kvloom.daemon.launch import READY

if __name__ == "__main__":
    logging.basicConfig(format="kvloom copier: %(message)s")
    host.keep_memory_out_of_core_dumps()
    Copier(1)  # loads the kernel
    listener = socket.create_server(sys.argv[1], family=socket.AF_UNIX)
    try:
        threading.Thread(target=Server().serve, args=(listener,), daemon=True).start()
        print(READY, flush=True)
        sys.stdin.read()
    finally:
        os.unlink(sys.argv[1])
        os._exit(0)  # with copies still running, nothing may be torn down first
