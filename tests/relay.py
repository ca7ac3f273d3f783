"""A TCP relay on loopback, in front of a server that a test has started."""

import contextlib
import select
import socket
import threading


class Relay:
    """Records the traffic in both directions, and passes each piece that the server sends through `change`.

    If `change` returns None, the connection ends. With `tls`, a `PeerTrust`, the relay terminates each side's TLS.
    """

    def __init__(self, stack, server_port, change=lambda data: data, tls=None):
        self.tls = tls
        self.recording = []
        self._change = change
        self._server_port = server_port
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = self._listener.getsockname()[1]
        stack.callback(self._listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept_forever, daemon=True).start()

    def _accept_forever(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve_client, args=(client,), daemon=True).start()

    def _serve_client(self, client):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.enter_context(client)
            server = stack.enter_context(socket.create_connection(("127.0.0.1", self._server_port)))
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.tls:
                client = stack.enter_context(self.tls.server_context.wrap_socket(client, server_side=True))
                server = stack.enter_context(self.tls.client_context.wrap_socket(server))
            self._forward(client, server)

    def _forward(self, client, server):
        """Copy bytes both ways until the connection ends."""
        readable = select.poll()
        for end in (client, server):
            readable.register(end, select.POLLIN)
        while True:
            ready_fd, _ = readable.poll()[0]
            source, target = (client, server) if ready_fd == client.fileno() else (server, client)
            data = source.recv(1 << 20)
            if not data:
                return
            self.recording.append(data)
            if source is server:
                data = self._change(data)
                if data is None:
                    return
            target.sendall(data)
