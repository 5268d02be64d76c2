import json
import shutil
from functools import cache

import diffusers
import pytest
import torch
from safetensors.torch import save_file

import nbkit
from nbkit.export.whole_model import in_original_layout
from nbkit.families.opening import open_model
from nbkit.loading.weights import load_weights
from tests.support.sites import KEY, Sites


@pytest.fixture(scope="session")
def original(model):
    """The tensors of a tiny model's single file. test_single_files.py holds their names to diffusers' own."""

    @cache
    def original(family):
        opened = open_model(nbkit.Config(model=model(family), data="none", output="none"))
        source, plan = opened.source, opened.plan("fp32")
        parts = opened.layout.parts.items()
        layouts = (
            in_original_layout(load_weights(source, name, plan), part, source.config(name)) for name, part in parts
        )
        return {key: tensor.clone() for layout in layouts for key, tensor in layout.items()}

    return lambda family: dict(original(family))


@pytest.fixture(scope="session")
def wide_flux(model, tmp_path_factory):
    """Its rows hold whole blocks of each format."""
    folder = shutil.copytree(model("flux-dev"), tmp_path_factory.mktemp("wide") / "model")
    config = json.loads((folder / "transformer/config.json").read_text()) | {"num_attention_heads": 4}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        diffusers.FluxTransformer2DModel.from_config(config).save_pretrained(folder / "transformer")
    return folder


@pytest.fixture
def from_file(configure, model, original, tmp_path):
    def from_file(family, tensors=None, metadata=None, **settings):
        save_file(original(family) if tensors is None else tensors, path := tmp_path / "model.safetensors", metadata)
        return configure(**{"model": path, "components_from": model(family), **settings})

    return from_file


@pytest.fixture
def sites(monkeypatch, tmp_path):
    monkeypatch.setenv("CIVITAI_API_KEY", KEY)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "machine"))
    monkeypatch.setattr("nbkit.network.WAITS", (0, 0))
    monkeypatch.setattr("nbkit.loading.links.FIRST_BYTES", 2**12)
    with Sites(monkeypatch) as sites:
        yield sites
        sites.shutdown()
