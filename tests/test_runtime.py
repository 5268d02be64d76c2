"""What nbkit says on a machine whose GPU or libraries are too old, and the releases that it gets by on."""

import os
import subprocess
import sys

import diffusers
import pytest
import torch

import nbkit
from nbkit.__main__ import main
from nbkit.runtime import require_supported_gpu

WITHOUT_PASCAL = ["sm_70", "sm_75", "sm_80", "sm_90a", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def gpu(monkeypatch):
    def put_in(name, capability, built_for):
        answers = {"is_available": True, "get_device_name": name, "get_device_capability": capability}
        for question, answer in (answers | {"get_arch_list": built_for}).items():
            monkeypatch.setattr(torch.cuda, question, lambda *_, answer=answer: answer)

    return put_in


def test_a_p100_is_refused_with_what_to_choose_before_anything_is_read(gpu, configure, hub, monkeypatch, capsys):
    config, said = configure(model="someone/large"), r"P100.*too old.*Accelerator > GPU T4"
    gpu("Tesla P100-PCIE-16GB", (6, 0), WITHOUT_PASCAL)
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    for action in (nbkit.Trainer, nbkit.write_captions, lambda config: nbkit.load_pipeline(config.model)):
        with pytest.raises(nbkit.Error, match=said):
            action(config)
    assert main(["check"]) == 1 and "GPU T4" in capsys.readouterr().err
    assert not hub.requests


@pytest.mark.parametrize(("capability", "built_for"), [((7, 0), WITHOUT_PASCAL), ((6, 1), ["sm_50", "sm_60", "sm_75"])])
def test_an_old_gpu_is_taken_by_a_torch_that_has_kernels_for_it(gpu, capability, built_for):
    gpu("An old card", capability, built_for)
    require_supported_gpu()


@pytest.mark.parametrize(("title", "pipeline"), [("Anima", "AnimaModularPipeline"), ("Krea 2", "Krea2Pipeline")])
def test_a_family_that_diffusers_lacks_is_refused_by_name(configure, tmp_path, monkeypatch, title, pipeline):
    names = [name for name in dir(diffusers) if name != pipeline]
    monkeypatch.setattr(type(diffusers), "__dir__", lambda _: names)
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    (folder := tmp_path / "model").mkdir()
    (folder / "model_index.json").write_text(f'{{"_class_name": "{pipeline}"}}')
    with pytest.raises(nbkit.Error, match=f"{title} needs a newer diffusers than {diffusers.__version__}.*Colab"):
        nbkit.Trainer(configure(model=folder))


@pytest.mark.slow
@pytest.mark.each_version
@pytest.mark.parametrize("release", ["0.41.0", "0.42.1"])
def test_a_release_of_diffusers_between_the_pinned_ones_trains_beside_colabs_torchao(tmp_path, release):
    """It installs from the package index. Without a workaround, 0.41.0 can import no model there."""
    pytest.importorskip("torchao")
    packages = [f"diffusers=={release}", "huggingface_hub==1.32.0", "safetensors==0.8.0"]
    install = ["pip", "install", "--quiet", "--no-compile", "--no-deps", "--target", tmp_path / "libraries", *packages]
    subprocess.run([sys.executable, "-m", *install], check=True)
    program = f"""
import nbkit
config = nbkit.Config(model="demo", data="demo", output={str(tmp_path / "run")!r}, steps=2, sample_steps=2)
trainer = nbkit.Trainer(config)
trainer.run()
nbkit.load_pipeline("demo", trainer.export())
import diffusers
assert diffusers.__version__ == {release!r}
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": tmp_path / "libraries"}, check=True)
