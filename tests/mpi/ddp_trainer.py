"""For torchrun: trains with DDP, saves over DIRECTORY/last after each step, and loads that resharded."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel


def table(step):
    return torch.arange(512 * 512, dtype=torch.float32).reshape(512, 512) + step


def main(directory):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 5):
        model(torch.rand(8, 64)).square().mean().backward()
        optimizer.step()
        saved = {"model": model.state_dict(), "table": distribute_tensor(table(step), mesh, [Shard(0)])}
        dcp.save(saved, checkpoint_id=f"{directory}/last")
        dist.barrier()
        if step == 2:  # the next save meets this one unflushed
            continue
        loaded = {
            "model": {name: torch.zeros_like(tensor) for name, tensor in saved["model"].items()},
            "table": distribute_tensor(torch.zeros(512, 512), mesh, [Shard(1)]),
        }
        dcp.load(loaded, checkpoint_id=f"{directory}/last")
        torch.testing.assert_close(loaded["model"], dict(saved["model"]), rtol=0, atol=0)
        torch.testing.assert_close(loaded["table"].full_tensor(), table(step), rtol=0, atol=0)
        if dist.get_rank() == 1:
            print("loaded", step, flush=True)
    dist.destroy_process_group()


main(sys.argv[1])
