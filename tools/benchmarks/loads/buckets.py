"""A job on an S3 bucket: a real MinIO behind a link of its own, in a network that has only loopback."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from subprocess import run as run_program

from rig import GIB, MIB, Daemon, RigError, Share, StokerMount, make_file, make_samples
from rig.bucket import BUCKET, S3Server, own_network
from rig.programs import find_program
from rig.slowlink import SlowLink

from ..load import LINK, Figures, Load, Workload
from ..readers import (
    Read,
    compare_fully,
    deal,
    in_workers,
    ranges,
    read_files,
    shuffled,
    total_bytes,
    verify,
    walk,
    whole_files,
)
from ..ways import Way
from .big_files import load_mapped

LATENCY_S, BANDWIDTH, CONNECTION_BANDWIDTH = 0.02, 200e6, 50e6
WAYS = ("stage", "rclone", "s3fs", "s3torchconnector", "stoker")
DEFAULT_TTL_S = 60
URL = f"s3://{BUCKET}"


@contextmanager
def files_by(way: Way) -> Iterator[Path]:
    """Each way has the options that make it quickest on a bucket that does not change."""
    path, endpoint = way.directory / "mount", os.environ["AWS_ENDPOINT_URL"]
    remote = [
        f":s3,provider=Minio,env_auth,endpoint='{endpoint}':{BUCKET}",
        "--config=",
        "--use-server-modtime",
    ]
    if way.name == "stage":
        flags = ["--transfers=64", "--checkers=64", "--ignore-checksum", "--inplace", "--fast-list"]
        run_program([find_program("RCLONE", "rclone"), "copy", *remote, way.cache, *flags], check=True)
        yield way.cache
        return
    daemon: Daemon
    if way.name == "rclone":
        flags = ["--read-only", "--vfs-cache-mode=full", "--vfs-fast-fingerprint", f"--cache-dir={way.cache}"]
        flags += ["--dir-cache-time=1h", "--attr-timeout=1h", "--max-read-ahead=1M"]
        daemon = Daemon([find_program("RCLONE", "rclone"), "mount", *remote, path, *flags], path)
    elif way.name == "s3fs":
        options = f"ro,url={endpoint},use_path_request_style,use_cache={way.cache},parallel_count=16"
        keys = {
            name.replace("_", ""): os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
        }
        daemon = Daemon([find_program("S3FS", "s3fs"), BUCKET, path, "-f", "-o", options], path, env=keys)
    else:
        daemon = StokerMount(URL, path, *way.stoker_flags, cache=way.cache)
    with daemon:
        yield path


def connector_images(reads: Sequence[Read]) -> None:
    from s3torchconnector import S3ClientConfig, S3MapDataset

    images = S3MapDataset.from_prefix(
        URL,
        region="us-east-1",
        endpoint=os.environ["AWS_ENDPOINT_URL"],
        s3client_config=S3ClientConfig(force_path_style=True),
    )
    if len(images) != len(reads):
        raise RigError(f"listed {len(images)} objects of {len(reads)}")
    places = {name: place for place, name in enumerate(sorted(read.name for read in reads))}

    def work(part: Sequence[Read]) -> None:
        for read in part:
            verify(Path(BUCKET), read, images[places[read.name]].read())

    in_workers(work, deal(reads))


def connector_model(tensors: Sequence[Read]) -> None:
    """It cannot map an object. Its reader for checkpoints keeps all that it has streamed."""
    from s3torchconnector import S3Checkpoint, S3ClientConfig

    def work(part: Sequence[Read]) -> None:
        config = S3ClientConfig(force_path_style=True)
        checkpoint = S3Checkpoint(
            "us-east-1", endpoint=os.environ["AWS_ENDPOINT_URL"], s3client_config=config
        )
        with checkpoint.reader(f"{URL}/{part[0].name}") as reader:
            for tensor in part:
                reader.seek(tensor.offset)
                verify(Path(BUCKET), tensor, reader.read(tensor.length))

    in_workers(work, [tensors])


def on_bucket(
    share: Share,
    reads: Sequence[Read],
    on_files: Callable[[Path, Sequence[Read]], None],
    on_connector: Callable[[Sequence[Read]], None],
) -> Workload:
    """Uploads the share's files, and keeps the server until the workload is closed."""
    size = total_bytes(reads)
    with ExitStack() as stack:
        stack.enter_context(own_network())
        server = stack.enter_context(S3Server(share.disk.parent / "server"))
        server.upload(share.disk)
        link = SlowLink(
            server.port, latency_s=LATENCY_S, bandwidth=BANDWIDTH, connection_bandwidth=CONNECTION_BANDWIDTH
        )
        os.environ.update(server.env, AWS_ENDPOINT_URL=stack.enter_context(link).url)
        close = stack.pop_all().close

    def run(way: Way) -> Figures:
        if way.name == "s3torchconnector":
            sys.path.append(os.environ.get("S3TORCHCONNECTOR", ""))
            try:
                __import__(way.name)  # PyTorch takes seconds to load, which no other way is charged
            except ImportError as error:
                raise RigError(f"{way.name} is not installed: {error}") from None
        figures = {}
        for epoch, label in enumerate(["first", "next_job", "later_job"][: 3 if way.name == "stoker" else 2]):
            if label == "later_job":
                time.sleep(DEFAULT_TTL_S)  # so that each right has to be shown again
            os.sync()  # the page cache stays, since the server on this machine needs it
            order, (requests, moved), started = shuffled(reads, epoch), link.counts(), time.monotonic()
            with ExitStack() as mounts:
                if way.name == "s3torchconnector":
                    on_connector(order)
                else:
                    on_files(root := mounts.enter_context(files_by(way)), order)
                figures[f"{label}_s"] = time.monotonic() - started
                figures[f"{label}_traffic"] = (link.counts()[1] - moved) / size
                figures[f"{label}_requests"] = link.counts()[0] - requests
                if epoch and way.name == "stoker":
                    compare_fully(root, share.disk, {read.name for read in reads})
        return figures

    return Workload(size, run, BANDWIDTH, close)


def prepare_images(share: Share, count: int) -> Workload:
    def epoch(root: Path, order: Sequence[Read]) -> None:
        walk(root, count)
        read_files(root, order)

    reads = whole_files(share.disk, make_samples(share.disk, count, 112_000, classes=30))
    return on_bucket(share, reads, epoch, connector_images)


def prepare_model(share: Share) -> Workload:
    name = "checkpoint/model.safetensors"
    make_file(share.disk / name, GIB)
    return on_bucket(share, ranges(share.disk, name, 2 * MIB), load_mapped, connector_model)


LOADS = [
    Load(
        "bucket-images",
        "3,000 objects of 112 KB, listed and shuffled; 20 ms a request, 50 MB/s a connection",
        partial(prepare_images, count=3000),
        {"first_s": "stage"},
        WAYS,
    ),
    Load(
        "bucket-model",
        "1 GiB of weights in that bucket, mapped and read out of order",
        prepare_model,
        {"first_s": LINK},
        WAYS,
    ),
]
