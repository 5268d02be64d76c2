import gc
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings as hypothesis_settings
from PIL import Image

import nbkit
from tests.support.drive import Drive
from tests.support.hub import TOKEN, XET_SETTINGS, Hub

# For the few tests that download a real model. Test processes inherit what follows, and so need it passed on.
_HUBS_OWN = ("HF_", "XDG_")
_given = {name: value for name, value in os.environ.items() if name.startswith(_HUBS_OWN)}
OUTSIDE = {name: value for name, value in os.environ.items() if not name.startswith(_HUBS_OWN)}
OUTSIDE |= json.loads(os.environ.setdefault("NBKIT_TEST_OUTSIDE", json.dumps(_given)))
# huggingface_hub reads these once, on import. Every request of every test goes to the stand-in.
HUB, HUB_HOME = Hub(), tempfile.TemporaryDirectory()
os.environ.update(HF_ENDPOINT=HUB.url, HF_HOME=HUB_HOME.name, HF_HUB_CACHE=f"{HUB_HOME.name}/hub")
os.environ.update(HF_HUB_OFFLINE="0", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_DATASETS_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_XET="1")
os.environ.update(XET_SETTINGS, XDG_CACHE_HOME=f"{HUB_HOME.name}/cache")
# One thread each lets the test processes share the cores. No test reaches Weights & Biases, or Microsoft.
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", ORT_DISABLE_TELEMETRY="1")
hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis_settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and tests press Stop.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Importing torch and building models make many objects and little garbage.
gc.set_threshold(50_000)
# JupyterLab brings this optional check of URLs, which jsonschema, and so nbformat, would take four seconds to import.
sys.modules["rfc3987_syntax"] = None

SMALL_RUN = {"prompt": "a photo of sks toy", "resolution": 32, "steps": 6, "rank": 2, "learning_rate": 1e-2}
# The default gallery has four samples. A test of it gives `sample_prompts=()`.
SMALL_RUN |= {"sample_every": 0, "sample_steps": 3, "sample_prompts": SMALL_RUN["prompt"]}


def pytest_configure(config):
    # Exact bits are promised on a CPU, so only `-m gpu` sees the GPU.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_sessionfinish(session):
    gc.unfreeze()
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.option.markexpr == "gpu" and reporter.stats.keys() & {"passed", "skipped"} == {"skipped"}:
        reporter.write_line("\nNo GPU test passed. Does torch see a CUDA GPU here?", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_runtest_setup(item):
    # Trainers collect garbage often. This spares them a walk through all that was imported or built before.
    gc.collect()
    gc.freeze()
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU, and `-m gpu`")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny model, by family. Tests that change it use `model_copy`."""
    from nbkit.demo import tiny_models

    @cache
    def build(family, seed=0):
        if not tiny_models.is_installed(family):
            pytest.skip(f"this release of diffusers has no {family}")
        return tiny_models.build(family, tmp_path_factory.mktemp(family), seed)

    return build


@pytest.fixture(scope="session")
def published():
    """The folder of a real model from the Hub, which is kept in the usual cache."""

    def download(repo_id):
        program = f"""import huggingface_hub
print(huggingface_hub.snapshot_download({repo_id!r}, allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"]))"""
        result = subprocess.run([sys.executable, "-c", program], env=OUTSIDE, capture_output=True, text=True)
        if result.returncode:
            pytest.skip(f"{repo_id} cannot be downloaded here")
        return result.stdout.strip()

    return cache(download)


@pytest.fixture
def model_copy(model, tmp_path):
    return lambda family: shutil.copytree(model(family), tmp_path / "model")


def write_photos(folder):
    """Five smooth random pictures in three shapes. Two have captions of their own."""
    folder.mkdir()
    for number, size in enumerate([(80, 80), (120, 60), (50, 90), (64, 64), (130, 60)]):
        pixels = np.random.default_rng(number).integers(0, 256, (6, 6, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(folder / f"{number}.png")
    (folder / "0.txt").write_text("sks, toy, red, on a table")
    (folder / "1.txt").write_text("sks, toy, in the grass")
    return folder


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


@pytest.fixture
def configure(model, photos, tmp_path):
    def configure(family="sd1", **changes):
        places = {"model": changes.get("model") or model(family), "data": photos, "output": tmp_path / "run"}
        return nbkit.Config(**places | SMALL_RUN | changes)

    return configure


@pytest.fixture(scope="session")
def shared_run(model, tmp_path_factory):
    """Trains `configure(**changes)` once for all tests, to the end or for `until` steps: its folder and weights."""
    photos = write_photos(tmp_path_factory.mktemp("shared") / "photos")

    @cache
    def shared_run(until=None, **changes):
        places = {"model": model("sd1"), "data": photos, "output": tmp_path_factory.mktemp("shared") / "run"}
        trainer = nbkit.Trainer(nbkit.Config(**places | SMALL_RUN | changes))
        trainer.run(steps=until)
        return places["output"], trainer.weights()

    return shared_run


@pytest.fixture
def saved_run(shared_run, tmp_path):
    """Puts a copy of a shared run where `configure` looks for one."""
    return lambda **changes: shutil.copytree(shared_run(**changes)[0], tmp_path / "run")


@pytest.fixture
def straight_weights(shared_run):
    """Those of an uninterrupted run. A test that changes the photos, the model or the machine needs `uninterrupted`."""
    return lambda **changes: shared_run(**changes)[1]


@pytest.fixture
def hub():
    def clear():
        HUB.reset()
        shutil.rmtree(os.environ["HF_HUB_CACHE"], ignore_errors=True)

    clear()
    yield HUB
    # Any later run would use a DINOv2 that was left here.
    clear()


@pytest.fixture
def machines(hub, tmp_path, monkeypatch):
    """Machines that have a token for the Hub, on which minutes pass in a moment."""
    from nbkit.storage.uploader import all_uploaders

    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("nbkit.network.WAITS", (0, 0))
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setattr("nbkit.storage.places._on_hub", None)
    monkeypatch.setattr("nbkit.storage.uploader._uploaders", {})
    for name in ("SECONDS_BETWEEN_UPLOADS", "SECONDS_BETWEEN_LISTS", "FIRST_RETRY_SECONDS", "LAST_RETRY_SECONDS"):
        monkeypatch.setattr(f"nbkit.storage.uploader.{name}", 0.05)
    monkeypatch.setattr("nbkit.storage.uploader.PATIENCE_SECONDS", 0)

    def connect(machine, **options):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        return nbkit.connect_hub("someone/runs", **options)

    yield connect
    hub.faults.clear()
    for bucket in hub.buckets.values():
        bucket.private, bucket.quota = True, math.inf
    assert all(uploader.wait(5) for uploader in all_uploaders())


@pytest.fixture
def uninterrupted(configure, tmp_path):
    from tests.support.checks import finished

    return lambda *family, **settings: finished(configure(*family, output=tmp_path / "uninterrupted", **settings))


@pytest.fixture
def drive(tmp_path, monkeypatch):
    monkeypatch.setattr("nbkit.storage.drive.MOUNT", tmp_path / "drive")
    yield (mounted := Drive(tmp_path / "drive", monkeypatch))
    mounted.recover()
