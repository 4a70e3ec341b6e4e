"""Real S3 servers on loopback, in a network from which nothing else can be reached. Needs root."""

import contextlib
import ctypes
import hashlib
import hmac
import http.client
import os
import socket
import ssl
import subprocess
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from .errors import RigError
from .programs import find_program
from .proxy import Certificate, Endpoint, FaultProxy
from .waiting import wait_for

CLONE_NEWNET = 0x40000000
BUCKET = "data"
# Where need_s3_servers of tools/setup.sh puts them.
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
SERVERS = Path(os.environ.get("STOKER_DEPS") or _CACHE / "stoker-deps") / "s3-servers/bin"
# Garage takes keys of this form only.
KEY, SECRET = "GK" + "0123456789ab" * 2, "5ec2e7" * 10 + "abcd"

# What keeps a client that was told nothing else from looking for AWS, or for the user's own credentials.
NOWHERE = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT": "http://127.0.0.1:1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}

_own_networks: set[str] = set()


@contextlib.contextmanager
def own_network() -> Iterator[None]:
    """Gives this thread, and whatever it starts, only loopback, and none of the user's settings for AWS."""
    libc = ctypes.CDLL(None, use_errno=True)
    names = [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        hidden = {name: os.environ.pop(name) for name in names}
        os.environ.update(NOWHERE)
        _own_networks.add(os.readlink("/proc/thread-self/ns/net"))
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                del os.environ[name]
            os.environ.update(hidden)
            if libc.setns(outside.fileno(), CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), "cannot leave the network namespace")


def signature(secret: str, scope: str, stamp: str, canonical_request: str) -> str:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    digest = hashlib.sha256(canonical_request.encode()).hexdigest()
    return hmac.digest(key, f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{digest}".encode(), "sha256").hex()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class S3Server(Endpoint):
    """MinIO or Garage, with the empty bucket s3://data and its files in `top`. Start it inside own_network().

    `env` leads a client to it. MinIO also answers in host style, at data.localhost. Garage has no TLS of its
    own, so it gets a proxy for that.
    """

    def __init__(
        self, top: Path, kind: str = "minio", *, tls: bool = False, region: str = "us-east-1"
    ) -> None:
        self.top, self.kind, self.region = top, kind, region
        top.mkdir(parents=True, exist_ok=True)
        self.certificate = Certificate(top / "certs") if tls else None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "S3Server":
        if os.readlink("/proc/thread-self/ns/net") not in _own_networks:
            raise RigError("an S3 server must be started inside own_network()")
        with contextlib.ExitStack() as stack:
            self._stack = stack
            self.port = _free_port()
            if self.kind == "minio":
                self._start_minio()
            else:
                self._start_garage()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def env(self) -> dict[str, str]:
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        return {"AWS_REGION": self.region, **keys, **super().env}

    def connect(self) -> http.client.HTTPConnection:
        if self.certificate:
            context = ssl.create_default_context(cafile=self.certificate.path)
            return http.client.HTTPSConnection("127.0.0.1", self.port, context=context, timeout=60)
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def request(
        self,
        method: str,
        path: str,
        body: bytes = b"",
        query: Mapping[str, str] | None = None,
        service: str = "s3",
    ) -> tuple[http.client.HTTPMessage, bytes]:
        """Makes a signed request for `path`, which begins with /BUCKET, and fails unless it succeeds."""
        target = quote(path, errors="surrogateescape")
        words = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted((query or {}).items()))
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        payload = "UNSIGNED-PAYLOAD" if service == "s3" else hashlib.sha256(body).hexdigest()
        headers = {"host": f"127.0.0.1:{self.port}", "x-amz-content-sha256": payload, "x-amz-date": stamp}
        names, scope = ";".join(headers), f"{stamp[:8]}/{self.region}/{service}/aws4_request"
        lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
        signed = signature(SECRET, scope, stamp, "\n".join([method, target, words, lines, names, payload]))
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={KEY}/{scope}, SignedHeaders={names}, Signature={signed}"
        )
        if service != "s3":
            headers["content-type"] = "application/x-www-form-urlencoded"
        for pause in 0, 0.1, 0.5, 2, 5:  # under load, Garage gives 503 for a locked database
            time.sleep(pause)
            with contextlib.closing(self.connect()) as connection:
                connection.request(method, f"{target}?{words}" if words else target, body, headers)
                reply = connection.getresponse()
                text = reply.read()
            if reply.status != 503:
                break
        if reply.status >= 300:
            raise RigError(f"{method} {path}: {reply.status} {text.decode(errors='replace')}")
        return reply.headers, text

    def put(self, key: str, data: bytes, bucket: str = BUCKET) -> str:
        """Returns the ETag, without its quotes."""
        return str(self.request("PUT", f"/{bucket}/{key}", data)[0]["ETag"]).strip('"')

    def delete(self, key: str, bucket: str = BUCKET) -> None:
        self.request("DELETE", f"/{bucket}/{key}")

    def upload(self, directory: Path, prefix: str = "") -> None:
        """Puts each file below `directory` under `prefix` and its relative path."""
        files = [path for path in directory.rglob("*") if path.is_file()]
        with ThreadPoolExecutor(8) as pool:
            list(
                pool.map(
                    lambda path: self.put(f"{prefix}{path.relative_to(directory)}", path.read_bytes()), files
                )
            )

    def _spawn(self, command: list[str | Path], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        with open(self.top / "log", "wb") as log:
            words = ["setpriv", "--pdeathsig", "KILL", *map(str, command)]
            process = subprocess.Popen(
                words, env={**os.environ, **env}, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def _is_running(self, process: subprocess.Popen[bytes]) -> bool:
        if process.poll() is not None:
            raise RigError(f"{self.kind} ended: {(self.top / 'log').read_text(errors='replace')}")
        return True

    def _makes_bucket(self) -> bool:
        with contextlib.suppress(OSError, RigError):
            return bool(self.request("PUT", f"/{BUCKET}"))
        return False

    def _start_minio(self) -> None:
        env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_SITE_REGION": self.region}
        env |= {
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_DOMAIN": "localhost",
            "HOME": str(self.top),
        }
        command: list[str | Path] = [
            find_program("MINIO", SERVERS / "minio"),
            "server",
            "--quiet",
            self.top / "objects",
        ]
        command += ["--address", f"127.0.0.1:{self.port}", "--certs-dir", self.top / "certs"]
        process = self._spawn(command, env)
        wait_for(lambda: self._is_running(process) and self._makes_bucket(), "MinIO", 90, 0.05)

    def _start_garage(self) -> None:
        config = self.top / "garage.toml"
        config.write_text(
            f'metadata_dir = "{self.top}/meta"\ndata_dir = "{self.top}/objects"\ndb_engine = "sqlite"\n'
            f'replication_factor = 1\ncompression_level = "none"\nrpc_secret = "{"0" * 64}"\n'
            f'rpc_bind_addr = "127.0.0.1:{(rpc := _free_port())}"\nrpc_public_addr = "127.0.0.1:{rpc}"\n'
            f'[s3_api]\ns3_region = "{self.region}"\napi_bind_addr = "127.0.0.1:{self.port}"\n'
        )
        garage: list[str | Path] = [find_program("GARAGE", SERVERS / "garage"), "-c", config]
        process = self._spawn([*garage, "server"], {"RUST_LOG": "warn"})

        def run(*words: str, check: bool = True) -> subprocess.CompletedProcess[str]:
            return subprocess.run([*garage, *words], capture_output=True, text=True, check=check)

        wait_for(
            lambda: self._is_running(process) and run("status", check=False).returncode == 0,
            "Garage",
            90,
            0.05,
        )
        run("layout", "assign", "-z", "here", "-c", "100G", run("node", "id", "-q").stdout[:16])
        run("layout", "apply", "--version", "1")
        run("key", "import", "--yes", KEY, SECRET)
        run("key", "allow", "--create-bucket", KEY)
        certificate, self.certificate = self.certificate, None
        if certificate:
            plain = self.port
            front = FaultProxy(
                lambda: http.client.HTTPConnection("127.0.0.1", plain), certificate=certificate
            )
            self.port, self.certificate = self._stack.enter_context(front).port, certificate
        wait_for(self._makes_bucket, "Garage's bucket", 30, 0.05)
