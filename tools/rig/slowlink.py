"""The way to a distant server: a relay on loopback that delays each HTTP request and paces the replies."""

import contextlib
import multiprocessing
import socket
import threading
import time

PIECE_BYTES = 256 << 10


class _Line:
    """Carries `bandwidth` bytes a second, in the order in which they come."""

    def __init__(self, bandwidth: float) -> None:
        self._bandwidth, self._free_at, self._lock = bandwidth, 0.0, threading.Lock()

    def arrival(self, size: int) -> float:
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic()) + size / self._bandwidth
            return self._free_at


class SlowLink:
    """Relays plain HTTP/1.1 requests without bodies to `server_port`, in a process of its own."""

    def __init__(
        self, server_port: int, *, latency_s: float, bandwidth: float, connection_bandwidth: float
    ) -> None:
        self._server_port, self._latency_s = server_port, latency_s
        self._link, self._connection_bandwidth = _Line(bandwidth), connection_bandwidth
        self._context = multiprocessing.get_context("fork")
        self._requests, self._bytes = self._context.Value("q"), self._context.Value("q")

    def __enter__(self) -> "SlowLink":
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self._process = self._context.Process(target=self._serve, args=[listener], daemon=True)
            self._process.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.join()

    def counts(self) -> tuple[int, int]:
        """The requests so far, and the bytes of their replies."""
        return self._requests.value, self._bytes.value

    def _serve(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._relay, args=[listener.accept()[0]], daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        with client, socket.create_connection(("127.0.0.1", self._server_port)) as server:
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._pass_replies, args=[server, client], daemon=True)
            replies.start()
            with contextlib.suppress(OSError):
                while request := client.recv(PIECE_BYTES):
                    if request.endswith(b"\r\n\r\n"):
                        with self._requests.get_lock():
                            self._requests.value += 1
                        time.sleep(self._latency_s)
                    server.sendall(request)
            with contextlib.suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            replies.join()

    def _pass_replies(self, server: socket.socket, client: socket.socket) -> None:
        own, buffer = _Line(self._connection_bandwidth), memoryview(bytearray(PIECE_BYTES))
        with contextlib.suppress(OSError):
            while size := server.recv_into(buffer):
                with self._bytes.get_lock():
                    self._bytes.value += size
                # A sleep overshoots, so the last millisecond is left to the next piece's.
                wait_s = max(own.arrival(size), self._link.arrival(size)) - time.monotonic() - 0.001
                if wait_s > 0:
                    time.sleep(wait_s)
                client.sendall(buffer[:size])
            client.shutdown(socket.SHUT_RDWR)
