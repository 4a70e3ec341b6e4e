"""stoker.Store with torch."""

import ml_dtypes
import numpy as np
import pytest

import stoker

pytestmark = pytest.mark.frameworks


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def store(tmp_path):
    return stoker.Store(tmp_path / "store")


def make_job(torch):
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(3000, 16), nn.BatchNorm1d(16), nn.Linear(16, 3000))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def train(torch, job, steps):
    for _ in range(steps):
        ids = torch.randint(3000, (32,))
        job["optimizer"].zero_grad()
        torch.nn.functional.cross_entropy(job["model"](ids), ids).backward()
        job["optimizer"].step()
        job["schedule"].step()


def test_training_resumes_exactly(torch, store):
    job = make_job(torch)
    train(torch, job, 3)
    store.persist({**{key: part.state_dict() for key, part in job.items()}, "random": torch.get_rng_state()})
    train(torch, job, 3)

    resumed, state = make_job(torch), stoker.Store(store.path).restore(framework="torch")
    for key, part in resumed.items():
        part.load_state_dict(state[key])
    torch.set_rng_state(state["random"])
    train(torch, resumed, 3)
    torch.testing.assert_close(resumed["model"].state_dict(), job["model"].state_dict(), rtol=0, atol=0)
    assert resumed["optimizer"].state_dict()["param_groups"] == job["optimizer"].state_dict()["param_groups"]
    assert state["model"]._metadata == job["model"].state_dict()._metadata


def test_a_model_is_stored_under_its_own_names_and_restored_in_place(torch, store):
    model, other = make_job(torch)["model"], make_job(torch)["model"]
    store.persist(model.state_dict(keep_vars=True))
    assert list(store.tensors()) == list(model.state_dict())
    stored = sum(path.stat().st_size for path in store.path.rglob("*") if path.is_file())
    assert stored < 1.5 * model[0].weight.nbytes, "the tied weight is stored once"
    assert store.restore(framework="torch")._metadata == model.state_dict()._metadata

    store.restore(out=other.state_dict(keep_vars=True))
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert other[2].weight is other[0].weight


def test_dtypes_and_views(torch, store):
    base = torch.randn(6, 8)
    dtypes = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float64 float8_e4m3fn"
    state = {name: base.abs().to(getattr(torch, name)) for name in dtypes.split(" ")}
    state |= {
        "transposed": base.T,
        "inner": base[2:4],
        "expanded": base[0].expand(3, 8),
        "learning": torch.nn.Parameter(base) * 2,
        "conjugate": torch.complex(base, base).conj(),
        "negative": torch.complex(base, base).conj().imag,
        "scalar": base[1, 1],
        "empty": base[:0],
    }
    store.persist(state)
    restored = store.restore(framework="torch")
    for name, tensor in state.items():
        assert (restored[name].dtype, restored[name].tolist()) == (tensor.dtype, tensor.tolist()), name
    assert store.restore()["bfloat16"].astype(np.float32).tolist() == state["bfloat16"].tolist()

    out = torch.zeros(6, 8, requires_grad=True)
    store.restore(names="transposed", out=out.T)
    assert torch.equal(out, base)


def test_four_bit_floats_are_stored_as_safetensors_has_them(torch, store, tmp_path):
    from safetensors.torch import load_file

    raw = {
        "matrix": torch.arange(6, dtype=torch.uint8).reshape(2, 3),
        "vector": torch.ones(5, dtype=torch.uint8),
    }
    store.persist({name: tensor.view(torch.float4_e2m1fn_x2) for name, tensor in raw.items()})
    store.export(tmp_path / "out.safetensors", "safetensors")
    for state in store.restore(framework="torch"), load_file(tmp_path / "out.safetensors"):
        torch.testing.assert_close({name: tensor.view(torch.uint8) for name, tensor in state.items()}, raw)


def test_nested_numpy_scalars_stay_scalars(store):
    rates = [np.float64(0.1), ml_dtypes.bfloat16(3), np.bool_(True)]
    store.persist({"rates": rates})
    assert repr(store.restore(framework="torch")["rates"]) == repr(rates)


def test_dirty_rows_may_be_a_batch_of_ids(torch, store):
    table = torch.nn.Parameter(torch.randn(8, 100)).T
    store.persist({"emb": table})
    ids = torch.tensor([[3, 99], [3, 0]])
    table.data[ids] = 0
    store.persist({"emb": table}, dirty={"emb": ids})
    store.persist(updates={"emb": (ids, table[ids])})
    assert torch.equal(store.restore(framework="torch", generation=2)["emb"], table)
    assert torch.equal(store.restore(framework="torch")["emb"], table)


def test_tensors_without_plain_data_are_refused(torch, store):
    for tensor in torch.eye(3).to_sparse(), torch.empty(3, device="meta"):
        with pytest.raises(stoker.UsageError, match=r"odd.*dense"):
            store.persist({"odd": tensor})
    assert store.generations() == []
