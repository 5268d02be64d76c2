"""nbkit runs no code from the Hub, whatever its libraries would fetch by default."""

import subprocess
import sys

import pytest
import transformers

import nbkit
from tests.support.checks import edit_json


@pytest.fixture
def kernel_requests(monkeypatch):
    """What each model that loads is asked about kernels. Versions that have no `kernels` to fetch with ask too."""
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, wanted, *__: asked.append(wanted))
    return asked


def test_text_encoders_load_without_hub_kernels(configure, kernel_requests):
    nbkit.Trainer(configure("flux-dev"))
    assert kernel_requests == [False, False]


def test_the_captioner_loads_without_hub_kernels(configure, monkeypatch, tmp_path):
    def refuse(name, **options):
        given.append(options)
        raise OSError

    given = []
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", lambda *_, **__: None)
    monkeypatch.setattr(transformers.AutoModelForImageTextToText, "from_pretrained", refuse)
    with pytest.raises(nbkit.Error, match="to write captions"):
        nbkit.write_captions(configure(), model=tmp_path)
    assert [(options["use_kernels"], options["trust_remote_code"]) for options in given] == [(False, False)]


def test_a_config_cannot_name_a_kernel(configure, model_copy):
    edit_json((folder := model_copy("sd1")) / "text_encoder/config.json", attn_implementation="someone/attention")
    assert nbkit.Trainer(configure(model=folder, train_text_encoder=True)).step().step == 1


@pytest.mark.slow
def test_importing_bitsandbytes_fetches_nothing(tmp_path):
    (tmp_path / "kernels.py").touch()  # for versions that come without it
    # As on a CPU that has the instructions for which it wants a kernel.
    program = """
import ctypes, sys
load = ctypes.cdll.LoadLibrary
def load_for_avx512_bf16(path):
    (library := load(path)).has_avx512bf16_cpu = lambda: True
    return library
ctypes.cdll.LoadLibrary = load_for_avx512_bf16
sys.path.append(sys.argv[1])
import kernels
kernels.get_kernel = lambda *_, **__: print('fetched')
import nbkit.workarounds, bitsandbytes
print(sys.modules['kernels'] is kernels)
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).split() == ["True"]
