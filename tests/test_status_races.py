"""Reports are made while the things that they count come and go."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

from rig import KIB, make_samples, wait_for

SECONDS = 3


def test_status_survives_the_removal_of_a_datasets_directories(scratch, mount):
    names = make_samples(scratch / "source", 120, KIB)
    for index in range(3000):
        (scratch / f"source/train/clip{index}").mkdir()
    daemon = mount(scratch / "source")
    for name in random.Random(0).sample(names, len(names)):
        (daemon.path / name).read_bytes()
    wait_for(lambda: daemon.status()["datasets"], "a dataset to be seen")
    clips = [daemon.path / f"train/clip{index}" for index in range(3000)]
    for clip in clips:
        os.listdir(clip)
    deadline = time.monotonic() + SECONDS

    def churn(own):
        while time.monotonic() < deadline:
            clip = random.choice(own)
            clip.rmdir()
            clip.mkdir()
            os.listdir(clip)

    with ThreadPoolExecutor(4) as pool:
        churning = [pool.submit(churn, clips[start::4]) for start in range(4)]
        while time.monotonic() < deadline:
            assert daemon.status()["restarts"] == 0
    assert [job.exception() for job in churning] == [None] * 4
