"""Saves torch.distributed checkpoints from one process for each mount: RENDEZVOUS MOUNT...

Each line of standard input is "save STEP" or "load STEP DIRECTORY", and is answered with "done".
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp


def state(ranks, step):
    return {f"part{rank}": torch.full((500_000 + 1000 * step,), float(step)) for rank in ranks}


def main(rendezvous, *mounts):
    rank = next((rank for rank in range(1, len(mounts)) if os.fork() == 0), 0)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=len(mounts))
    while True:
        dist.broadcast_object_list(asked := [sys.stdin.readline().split() if rank == 0 else None])
        match asked[0]:
            case ["save", step]:
                dcp.save(state([rank], int(step)), checkpoint_id=f"{mounts[rank]}/ckpt")
            case ["load", step, directory]:
                expected = state(range(len(mounts)), int(step))
                loaded = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
                dcp.load(loaded, checkpoint_id=directory)
                torch.testing.assert_close(loaded, expected)
            case _:
                os._exit(0)
        dist.barrier()
        if rank == 0:
            print("done", flush=True)


main(*sys.argv[1:])
