"""A TCP proxy on loopback, which fails in the ways that a network does."""

import contextlib
import socket
import threading


class _Connection:
    """Copies bytes both ways. It closes its sockets once both directions have ended."""

    def __init__(self, near, far):
        self.silent, self.open, self.carried = False, True, 0
        self._sockets, self._lock = (near, far), threading.Lock()
        for end in self._sockets:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=self._run, daemon=True).start()

    def cut(self):
        with self._lock:
            for end in self._sockets:
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def _run(self):
        back = threading.Thread(target=self._copy, args=self._sockets[::-1], daemon=True)
        back.start()
        self._copy(*self._sockets)
        back.join()
        with self._lock:
            self.open = False
            for end in self._sockets:
                end.close()

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not self.silent:
                    target.sendall(data)
                    self.carried += len(data)
        if not self.silent:  # A silent connection does not even pass on that it has ended.
            self.cut()


class Proxy:
    """Stands before a `Server`. New connections go to the port that `self.server` has then."""

    def __init__(self, server):
        self.server = server
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._connections, self._lock = [], threading.Lock()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    @property
    def carried(self):
        """The bytes that have gone through the connections that are open now."""
        return sum(connection.carried for connection in self._open())

    def cut(self):
        """Close the connections that are open now, and return how many there were."""
        connections = self._open()
        for connection in connections:
            connection.cut()
        return len(connections)

    def silence(self):
        """Swallow the bytes of the connections that are open now, and return how many there are."""
        connections = self._open()
        for connection in connections:
            connection.silent = True
        return len(connections)

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # This wakes the thread in `accept`.
        self._acceptor.join()
        self._listener.close()
        self.cut()

    def _open(self):
        with self._lock:
            self._connections = [each for each in self._connections if each.open]
            return list(self._connections)

    def _accept(self):
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            try:
                far = socket.create_connection(("127.0.0.1", self.server.port))
            except OSError:
                near.close()
                continue
            with self._lock:
                self._connections.append(_Connection(near, far))
