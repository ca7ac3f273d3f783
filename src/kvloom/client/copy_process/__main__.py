"""The copy process's entry point. Its one argument is the path of the socket to listen at.

It ends when its stdin closes, which happens when the engine closes that pipe or dies.
"""

import logging
import os
import socket
import sys
import threading
from typing import NoReturn

from kvloom.client.copy.copier import Copier
from kvloom.client.copy_process.server import CopyProcessServer
from kvloom.core import host
from kvloom.daemon.launch import READY


def main(socket_path: str) -> NoReturn:
    """Serve the engine's commands until it goes away."""
    logging.basicConfig(format="kvloom copier: %(message)s")
    host.keep_memory_out_of_core_dumps()
    Copier(threads=1)  # loads the kernels, so that no command waits for that
    listener = socket.create_server(socket_path, family=socket.AF_UNIX)
    try:
        threading.Thread(target=CopyProcessServer().serve, args=(listener,), daemon=True).start()
        print(READY, flush=True)
        sys.stdin.read()
    finally:
        os.unlink(socket_path)
        os._exit(0)  # copies may still be running, so the interpreter must not tear anything down first


if __name__ == "__main__":
    main(sys.argv[1])
