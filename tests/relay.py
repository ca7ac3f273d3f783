"""A TCP relay on loopback, in front of a server that a test has started."""

import contextlib
import select
import socket
import threading


class Relay:
    """It records both directions, and passes each piece that the server sends through `change`.

    If that returns None, the connection ends. With `tls`, a `Trust`, it ends each side's TLS itself.
    """

    def __init__(self, stack, server_port, change=lambda data: data, tls=None):
        self.change, self.tls = change, tls
        self.recording = []
        self._server_port = server_port
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = self._listener.getsockname()[1]
        stack.callback(self._listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._pass_on, args=(self._listener.accept()[0],), daemon=True).start()

    def _pass_on(self, client):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.enter_context(client)
            server = stack.enter_context(socket.create_connection(("127.0.0.1", self._server_port)))
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.tls:
                client = stack.enter_context(self.tls.as_server.wrap_socket(client, server_side=True))
                server = stack.enter_context(self.tls.as_client.wrap_socket(server))
            poll = select.poll()
            for end in (client, server):
                poll.register(end, select.POLLIN)
            while True:
                source, target = (client, server) if poll.poll()[0][0] == client.fileno() else (server, client)
                if not (data := source.recv(1 << 20)):
                    return
                self.recording.append(data)
                if source is server and (data := self.change(data)) is None:
                    return
                target.sendall(data)
