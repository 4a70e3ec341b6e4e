"""Views as torch and transformers read them."""

import numpy as np
import pytest
from viewing import make_store, noise

from rig import GIB
from stoker import Store

pytestmark = pytest.mark.frameworks


def test_torch_reads_every_kind_of_view(share, mount):
    import torch
    from safetensors.torch import load_file

    state = {
        "emb": torch.randn(700, 512),
        "bf16": torch.randn(5, 3).bfloat16(),
        "fp8": torch.randn(6, 2).to(torch.float8_e4m3fn),
        "step": torch.tensor(3),
        "empty": torch.zeros(0, 4),
    }
    store = Store(share.disk / "s")
    store.persist(state)
    state["emb"][[1, 699]] = 0
    store.persist({"emb": state["emb"]}, dirty={"emb": [1, 699]})
    root = mount(share.path, "--read-only").path / "s"
    for loaded in (
        torch.load(root / "model.pt", weights_only=True),
        torch.load(root / "model.pt", weights_only=True, mmap=True),
        load_file(root / "model.safetensors"),
    ):
        assert loaded.keys() == state.keys()
        for name, tensor in state.items():
            assert loaded[name].dtype == tensor.dtype and torch.equal(loaded[name].float(), tensor.float())
    assert torch.equal(torch.load(root / "shards/1-of-2/model.pt")["emb"], state["emb"][350:])


def test_torch_maps_views_above_4_gib(share, mount):
    import torch
    from safetensors import safe_open

    rows = 4 * GIB // 1024 + 8
    store = make_store(share.disk / "s", emb=np.zeros((4, 256), "f4"), after=np.arange(5))
    store.persist(updates={"emb": ([rows - 1], noise(1, 256), rows)})
    root = mount(share.path, "--no-prefetch").path / "s"
    loaded = torch.load(root / "model.pt", weights_only=True, mmap=True)
    assert loaded["after"].tolist() == [0, 1, 2, 3, 4]
    assert np.array_equal(loaded["emb"][-1:], noise(1, 256))
    with safe_open(root / "model.safetensors", "pt") as file:
        assert np.array_equal(file.get_slice("emb")[rows - 1 :], noise(1, 256))


def test_transformers_loads_a_model_from_a_store(share, mount):
    import torch
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=4000, n_positions=32, n_embd=64, n_layer=2, n_head=2)
    ).eval()
    Store(share.disk / "gpt2").persist(model.state_dict())
    model.config.save_pretrained(share.disk / "gpt2")
    loaded, info = AutoModelForCausalLM.from_pretrained(
        mount(share.path, "--read-only").path / "gpt2", local_files_only=True, output_loading_info=True
    )
    tokens = torch.arange(16)[None]
    assert not info["missing_keys"] and torch.equal(loaded(tokens).logits, model(tokens).logits)
