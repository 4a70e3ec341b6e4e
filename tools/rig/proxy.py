"""A proxy on loopback before an S3 server, which notes each request and spoils some on demand."""

import contextlib
import dataclasses
import http.client
import http.server
import socket
import ssl
import struct
import subprocess
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable


class Certificate:
    """A self-signed one, under the file names that MinIO looks for."""

    def __init__(self, directory: Path, names: str = "IP:127.0.0.1,DNS:localhost,DNS:data.localhost") -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.path, self.key = directory / "public.crt", directory / "private.key"
        command = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
        ]
        command += ["-subj", "/CN=rig", "-addext", f"subjectAltName={names}", "-days", "2"]
        subprocess.run([*command, "-out", self.path, "-keyout", self.key], check=True, capture_output=True)


@dataclasses.dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]  # with names in lower case
    body: bytes
    connection: int  # the client's port

    @property
    def kind(self) -> str:
        """One of list, get and head, for a client that only reads."""
        return "list" if "list-type=2" in self.target else self.method.lower()


@dataclasses.dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict[str, str] = dataclasses.field(default_factory=dict)  # with names in lower case
    sent: int | None = None  # after so many bytes of the body, or at -1 before the headers, comes the ending
    ending: str = "close"  # or reset, or stall


Forward = Callable[[Request], Reply]
Fault = Callable[[Request, Forward], Reply]


def error(
    status: int, code: str, message: str = "", headers: Mapping[str, str] | None = None, more: str = ""
) -> Fault:
    """Answers as S3 does. `more` is further XML."""
    body = f'<?xml version="1.0"?>\n<Error><Code>{code}</Code><Message>{message}</Message>{more}</Error>'
    return lambda request, forward: Reply(status, body.encode(), dict(headers or {}))


def cut(sent: int, ending: str = "close") -> Fault:
    """Spoils the server's reply; see Reply."""
    return lambda request, forward: dataclasses.replace(forward(request), sent=sent, ending=ending)


@runtime_checkable
class Server(Protocol):
    @property
    def env(self) -> dict[str, str]: ...
    def connect(self) -> http.client.HTTPConnection: ...


class Endpoint:
    """A port on loopback, and the variables that lead a client to it."""

    port: int
    certificate: Certificate | None

    @property
    def url(self) -> str:
        return f"{'https' if self.certificate else 'http'}://127.0.0.1:{self.port}"

    @property
    def env(self) -> dict[str, str]:
        trust = {"AWS_CA_BUNDLE": str(self.certificate.path)} if self.certificate else {}
        return {"AWS_ENDPOINT_URL": self.url, **trust}


class FaultProxy(Endpoint):
    """Passes requests to `server`, or through the connections that it makes. With None it is a mock, which
    has only what is injected. `requests` lists all that have come."""

    def __init__(
        self,
        server: Server | Callable[[], http.client.HTTPConnection] | None = None,
        *,
        certificate: Certificate | None = None,
    ) -> None:
        self.requests: list[Request] = []
        self.certificate = certificate
        self._connect = server.connect if isinstance(server, Server) else server
        self._server_env = server.env if isinstance(server, Server) else {}
        self._faults: list[tuple[Fault, Callable[[Request], object], list[float]]] = []
        self._lock = threading.Lock()

    def __enter__(self) -> "FaultProxy":
        self._listener = _Listener(self)
        self.port = self._listener.server_address[1]
        threading.Thread(target=self._listener.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._listener.shutdown()
        self._listener.server_close()

    @property
    def env(self) -> dict[str, str]:
        return self._server_env | super().env

    def inject(
        self, fault: Fault, times: float = 1, when: Callable[[Request], object] = lambda request: True
    ) -> None:
        """Lets `fault` answer requests that suit `when`, after earlier faults; `times` may be inf."""
        with self._lock:
            self._faults.append((fault, when, [times]))

    def present(self, certificate: Certificate) -> None:
        """Drops all connections, and shows `certificate` on the next."""
        self._listener.present(certificate)

    def heal(self) -> None:
        with self._lock:
            self._faults.clear()

    def count(self, kind: str) -> int:
        return sum(request.kind == kind for request in self.requests)

    def forward(self, request: Request) -> Reply:
        if self._connect is None:
            return Reply(404)
        with contextlib.closing(self._connect()) as connection:
            connection.putrequest(request.method, request.target, skip_host=True, skip_accept_encoding=True)
            for name, value in request.headers.items():
                connection.putheader(name, value)
            connection.endheaders(request.body)
            reply = connection.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            for name in "connection", "transfer-encoding", *(["content-length"] * (request.method != "HEAD")):
                headers.pop(name, None)
            return Reply(reply.status, reply.read(), headers)

    def answer(self, request: Request) -> Reply:
        chosen = None
        with self._lock:
            self.requests.append(request)
            for fault, when, left in self._faults:
                if chosen is None and left[0] > 0 and when(request):
                    left[0] -= 1
                    chosen = fault
        return chosen(request, self.forward) if chosen else self.forward(request)


class _Listener(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, proxy: FaultProxy) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.proxy = proxy
        self.context: ssl.SSLContext | None = None
        self.connections: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        if proxy.certificate:
            self.present(proxy.certificate)

    def present(self, certificate: Certificate) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(certificate.path, certificate.key)
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def get_request(self) -> tuple[socket.socket, object]:
        connection, address = self.socket.accept()
        if self.context:
            connection = self.context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        self.connections.add(connection)
        return connection, address

    def server_bind(self) -> None:
        """The inherited one would look up this machine's name."""
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Listener

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # a client may leave, or refuse the certificate
            super().handle()

    def serve(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        reply = self.server.proxy.answer(
            Request(self.command, self.path, headers, body, self.client_address[1])
        )
        if reply.sent != -1:
            self.send_response_only(reply.status)
            for name, value in {"content-length": str(len(reply.body)), **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(reply.body[: reply.sent])
        if reply.sent is None:
            return
        self.close_connection = True
        if reply.ending == "stall":
            self.connection.recv(1)  # until the client gives up
        elif reply.ending == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            socket.close(self.connection.detach())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve
