"""Trains tiny models with real frameworks: a line `FUNCTION ARGUMENT...` in, a line of JSON out.

It serves every test of a module, because the imports are slow. Start it in a new network namespace.
"""

import fcntl
import hashlib
import json
import multiprocessing
import os
import socket
import struct
import sys
import tempfile
import traceback

import lightning
import torch
import torch.distributed.checkpoint as dcp
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)).hexdigest()


def trainer(root, steps):
    """Goes on from the newest checkpoint in `root`, and keeps two."""
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=8192, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(8192, (32, 8))]
    arguments = transformers.TrainingArguments(
        root,
        max_steps=int(steps),
        save_steps=1,
        save_total_limit=2,
        per_device_train_batch_size=2,
        lr_scheduler_type="constant",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    resumes = bool(os.path.isdir(root) and os.listdir(root))
    transformers.Trainer(model, arguments, train_dataset=rows).train(resume_from_checkpoint=resumes)
    return digest(model.parameters())


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(600, 512)

    def training_step(self, batch):
        self.log("progress", float(self.global_step))
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def lightning_fit(root, epochs):
    """Goes on from last.ckpt in `root`, and keeps the two best."""
    torch.manual_seed(0)
    model, rows = Regression(), torch.randn(4, 600)
    saver = ModelCheckpoint(root, "{epoch}", monitor="progress", mode="max", save_top_k=2, save_last=True)
    fitter = lightning.Trainer(
        accelerator="cpu",
        max_epochs=int(epochs),
        callbacks=[saver],
        logger=CSVLogger(root, "logs"),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    last = f"{root}/last.ckpt"
    fitter.fit(model, torch.utils.data.DataLoader(rows, 2), ckpt_path=last if os.path.exists(last) else None)
    return digest(model.parameters())


def shard(rank, step):
    return torch.randn(600, 512, generator=torch.Generator().manual_seed(10 * step + rank))


def save_as_rank(rank, rendezvous, root, step):
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}/store", rank=rank, world_size=2)
    dcp.save({f"shard{rank}": shard(rank, step), "step": torch.tensor(step)}, checkpoint_id=root)
    torch.distributed.destroy_process_group()


def distributed_save(root, step):
    """Returns the exit status of each of two ranks."""
    with tempfile.TemporaryDirectory() as rendezvous:
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=save_as_rank, args=(rank, rendezvous, root, int(step))) for rank in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    return [rank.exitcode for rank in ranks]


def distributed_load(root):
    """Returns the step, and whether each shard is of that step."""
    state = {"shard0": torch.zeros(600, 512), "shard1": torch.zeros(600, 512), "step": torch.tensor(0)}
    dcp.load(state, checkpoint_id=root)
    step = int(state["step"])
    return [step, *(state[f"shard{rank}"].equal(shard(rank, step)) for rank in range(2))]


def serve():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    torch.set_num_threads(1)
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        for line in sys.stdin:
            name, *arguments = line.split()
            try:
                answer = {"result": globals()[name](*arguments)}
            except Exception:
                answer = {"error": traceback.format_exc()}
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve()
