"""Retries, resuming, the cause of a failure and the token, against the stand-in for the Hub."""

import errno
import hashlib
import math
import os
import re
import shutil
import signal
import socket
import sys
import threading
import time
import types
from pathlib import Path

import datasets
import huggingface_hub
import psutil
import pytest
import torch
import transformers
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.data.reading import read_sources
from nbkit.data.vision_models import EMBEDDING_MODEL
from nbkit.events import Progress, redirected
from nbkit.families.opening import open_model
from nbkit.interrupts import pausable
from nbkit.loading.hub import Address, Repository
from nbkit.runtime import is_colab
from tests.support.checks import finished, same_bits, stock_pipeline
from tests.support.hub import NARROW, OWNER, STRANGER, TOKEN, Fault, Hub

UNET = "unet/diffusion_pytorch_model.safetensors"
GET_UNET, GET_INDEX, MB = f"GET .*{UNET}", "GET .*model_index", 10**6
CHUNK = constants.DOWNLOAD_CHUNK_SIZE


@pytest.fixture(autouse=True)
def slept(monkeypatch):
    """The seconds that were to be waited. huggingface_hub's own waits in this process are skipped too."""
    monkeypatch.setattr("nbkit.network.sleep", (seconds := []).append)
    for module in ("utils._http", "file_download"):
        monkeypatch.setattr(f"huggingface_hub.{module}.time", types.SimpleNamespace(sleep=lambda _: None))
    return seconds


@pytest.fixture(autouse=True)
def fresh_kernel(monkeypatch):
    """With no memory of a secret."""
    monkeypatch.setattr("nbkit.network._secrets", {})
    monkeypatch.setattr("huggingface_hub.utils._auth._IS_GOOGLE_COLAB_CHECKED", False)
    monkeypatch.setattr("huggingface_hub.utils._auth._GOOGLE_COLAB_SECRET", None)
    monkeypatch.delenv("HF_TOKEN", raising=False)


@pytest.fixture
def small(hub, model):
    """The UNet of an org/model whose files are all too small for LFS, so that they download in this process."""
    hub.folders["org/model"] = model("sd1")
    return (model("sd1") / UNET).read_bytes()


@pytest.fixture
def unet(hub, model_copy):
    """Of org/model. A tensor that nothing reads makes it a large file, of more than one chunk.

    It compresses, so that Xet's count of bytes transferred lags its count of bytes written.
    """
    hub.folders["org/model"] = folder = model_copy("sd1")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / UNET).items()}
    save_file(tensors | {"padding": torch.randint(9, [3_000_000]).float()}, folder / UNET, {"format": "pt"})
    return (folder / UNET).read_bytes()


@pytest.fixture
def events():
    with redirected((events := []).append):
        yield events


@pytest.fixture
def offline(monkeypatch):
    """Call it to point the client at a port of ours on which nothing listens."""

    def cut():
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield cut


@pytest.fixture
def xet(hub, unet, tmp_path, monkeypatch):
    """The real hf_xet, with its storage in a folder."""
    hf_xet = pytest.importorskip("hf_xet")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hub.xet_url = f"local://{tmp_path / 'xet'}"
    with hf_xet.XetSession().new_upload_commit(endpoint=hub.xet_url) as commit:
        upload = commit.start_upload_bytes(unet)
    hub.xet_hashes[UNET] = upload.result().xet_info.hash


def load():
    """The UNet's bytes, as stock huggingface_hub finds them in the cache."""
    nbkit.load_pipeline("org/model")
    return Path(huggingface_hub.hf_hub_download("org/model", UNET, local_files_only=True)).read_bytes()


def read_configs():
    open_model(nbkit.Config(model="org/model", data="none", output="none"))


def bar(events):
    return [event.done for event in events if getattr(event, "task", "") == f"Downloading {UNET}"]


def retries(caplog):
    return [record.message for record in caplog.records if record.name == "nbkit"]


def is_left_running():
    readers = [thread for thread in threading.enumerate() if "_read" in thread.name]
    return readers + [child for child in psutil.Process().children() if "download_process" in str(child.cmdline())]


def wait_until(has_happened):
    for _ in range(6000):
        if has_happened():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Fault("HEAD .*model_index", math.inf, 502), "down or overloaded (HTTP 502"),
        (Fault("GET /api/", math.inf, 500), "down or overloaded (HTTP 500"),
        (Fault(GET_INDEX, math.inf, 503), "down or overloaded (HTTP 503"),
        (Fault(GET_INDEX, math.inf, 429), "rate limit"),
        (Fault(GET_INDEX, math.inf, cut_after=0), "connection dropped"),
        (Fault(GET_INDEX, math.inf), "connection timed out"),
    ],
)
def test_a_temporary_fault_is_retried_in_sight(hub, small, caplog, monkeypatch, fault, cause):
    if "timed out" in cause:
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
    hub.faults.append(fault)

    def recover(event):
        if getattr(event, "task", "") == "Waiting to retry" and len(retries(caplog)) == 2:
            hub.faults.clear()

    with redirected(recover):
        read_configs()
    first, second = retries(caplog)
    assert cause in first and first.endswith("Retry 1 of 6 in 1 s.") and second.endswith("Retry 2 of 6 in 2 s.")


@pytest.mark.parametrize("headers", [{"Retry-After": "70"}, {"RateLimit": '"resolvers";r=0;t=70'}])
def test_the_waits_grow_and_obey_the_server(hub, small, slept, headers):
    hub.faults += [Fault("GET /api/", 3, 500), Fault("GET /api/", 1, 429, headers)]
    read_configs()
    assert sum(slept) == 1 + 2 + 4 + 70


@pytest.mark.parametrize(
    ("fault", "message", "waits"),
    [
        (Fault(GET_INDEX, math.inf, 503), r"down or overloaded \(HTTP 503.*status\.huggingface\.co", 6),
        (Fault(GET_INDEX, math.inf, 429), "rate limit.*higher limit.*hf auth login", 6),
        (Fault("GET /api/", math.inf, 429, {"Retry-After": "3600"}), "rate limit.*again in 60 min", 0),
        (Fault(GET_INDEX, math.inf, cut_after=0), "connection dropped.*run this again", 6),
        (Fault(GET_INDEX, math.inf, 400), "HTTP 400", 0),
        (Fault("GET /api/", math.inf, 500), "down or overloaded", 6),
        (Fault("HEAD .*model_index", math.inf, 200), "other than Hugging Face answered", 0),
    ],
)
def test_a_fault_that_lasts_is_named(hub, small, caplog, fault, message, waits):
    hub.faults.append(fault)
    with pytest.raises(nbkit.Error, match=message):
        load()
    assert len(retries(caplog)) == waits


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Fault(GET_UNET, math.inf, 503), r"down or overloaded \(HTTP 503"),
        (Fault(f"HEAD .*{UNET}", math.inf, 403, {"X-Error-Code": "GatedRepo"}), "your token's account has no access"),
    ],
)
def test_a_large_files_failure_is_named_too(hub, unet, monkeypatch, capfd, fault, message):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("nbkit.network.WAITS", ())
    hub.faults.append(fault)
    with pytest.raises(nbkit.Error, match=message) as raised:
        load()
    assert TOKEN not in f"{raised.value} {capfd.readouterr()}" and not is_left_running()


def test_a_large_file_resumes_after_a_cut_and_its_bar_rises(hub, unet, events, caplog):
    hub.faults += [Fault(GET_UNET, status=429), Fault(GET_UNET, cut_after=CHUNK)]
    assert load() == unet and hub.sent[UNET] == len(unet)
    assert bar(events) == sorted(bar(events)) and {0, CHUNK // MB, math.ceil(len(unet) / MB)} <= set(bar(events))
    assert retries(caplog)[0].startswith(f"Downloading {UNET}: Retrying in 1s")


@pytest.mark.slow
def test_a_mirror_that_lists_no_sizes_still_gives_a_bar(hub, unet, events):
    hub.claimed_sizes[UNET] = None
    assert load() == unet and bar(events)[-1] == math.ceil(len(unet) / MB)


@pytest.mark.slow
@pytest.mark.each_version
def test_a_damaged_partial_file_does_not_reach_the_model(hub, unet):
    """huggingface_hub 1.11 carries on from such a file. Later releases ignore it."""
    (blobs := Path(constants.HF_HUB_CACHE, "models--org--model/blobs")).mkdir(parents=True)
    (blobs / f"{hashlib.sha256(unet).hexdigest()}.incomplete").write_bytes(bytes(MB))
    assert load() == unet


@pytest.mark.slow
def test_what_huggingface_hub_has_downloaded_is_not_fetched_again(hub, unet, tmp_path):
    huggingface_hub.hf_hub_download("org/model", UNET)
    hub.folders["org/model"] = shutil.copytree(hub.folders["org/model"], tmp_path / "a later commit")
    assert load() == unet and hub.sent[UNET] == len(unet)


@pytest.mark.slow
@pytest.mark.each_version
def test_a_redirect_to_storage_drops_the_token(hub, unet, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with Hub() as storage:
        storage.folders = hub.folders
        hub.faults.append(Fault(GET_UNET, math.inf, 302, {"Location": f"{storage.url}/org/model/resolve/main/{UNET}"}))
        try:
            assert load() == unet
        finally:
            storage.shutdown()
    assert (hub.authorizations, storage.authorizations) == ({f"Bearer {TOKEN}"}, {None})


def test_under_xet_the_bar_only_rises(hub, unet, xet, events):
    assert load() == unet and not hub.sent[UNET]
    assert bar(events) == sorted(bar(events)) and bar(events)[-1] == math.ceil(len(unet) / MB)


@pytest.mark.slow
@pytest.mark.each_version
@pytest.mark.parametrize("status", [404, None])
def test_http_takes_over_when_xet_fails_or_stalls(hub, unet, xet, monkeypatch, status):
    if status is None:
        monkeypatch.setattr("nbkit.loading.download.XET_TIMEOUT", 0.5)
    hub.xet_url = f"{hub.url}/storage"
    hub.faults.append(Fault("/storage/", math.inf, status))
    assert load() == unet and hub.sent[UNET] == len(unet) and not is_left_running()


@pytest.mark.parametrize(
    "fault",
    [
        Fault(GET_UNET, math.inf, 429, {"RateLimit": '"resolvers";r=0;t=300'}),
        pytest.param(Fault("/storage/", math.inf), marks=[pytest.mark.slow, pytest.mark.each_version]),
    ],
    ids=["rate limit", "stalled xet"],
)
def test_one_stop_ends_a_download_that_is_waiting(hub, unet, request, fault):
    """As within `run()`, where the first Stop only sets a flag."""
    if "storage" in fault.pattern:
        request.getfixturevalue("xet")
        hub.xet_url = f"{hub.url}/storage"
    hub.faults.append(fault)

    def press_stop(event):
        if bar([event]):
            wait_until(lambda: any(re.search(fault.pattern, line) for line in hub.requests))
            signal.raise_signal(signal.SIGINT)

    with pausable(), redirected(press_stop), pytest.raises(KeyboardInterrupt):
        load()
    assert not is_left_running()
    # 1.11 keeps a partial file to carry on from. The others' temporary files would be of no use.
    assert not list(Path(constants.HF_HUB_CACHE).rglob("*.*.incomplete"))


def test_a_shard_loads_while_the_next_downloads_and_stop_ends_both(hub, model_copy):
    hub.folders["org/model"] = folder = model_copy("sd1")
    unet = stock_pipeline(folder).unet
    shutil.rmtree(folder / "unet")
    unet.save_pretrained(folder / "unet", max_shard_size=2 * unet.get_memory_footprint() // 3)
    first, second = sorted((folder / "unet").glob("*.safetensors"))
    hub.claimed_sizes = {f"unet/{path.name}": MB for path in (first, second)}
    hub.faults.append(stall := Fault(f"GET .*{second.name}"))

    def press_stop(event):
        if getattr(event, "task", "") == "Loading the unet":
            wait_until(lambda: not stall.times)
            assert is_left_running()
            raise KeyboardInterrupt

    with redirected(press_stop), pytest.raises(KeyboardInterrupt):
        nbkit.load_pipeline("org/model")
    assert not is_left_running()
    assert same_bits(nbkit.load_pipeline("org/model").unet.state_dict(), unet.state_dict())
    assert hub.downloaded.count(f"unet/{first.name}") == 1


def test_stop_ends_a_wait_within_a_run(hub, configure, slept):
    """There the first Stop only sets a flag. The likeness model is fetched for the first sample."""
    hub.faults.append(Fault("dinov2", math.inf, 429, {"Retry-After": "300"}))

    def press_stop(event):
        if event == Progress("Waiting to retry", 2, 300):
            signal.raise_signal(signal.SIGINT)

    trainer = nbkit.Trainer(configure(likeness=True, sample_every=1, sample_steps=1))
    with redirected(press_stop):
        trainer.run()
    assert not trainer.finished and sum(slept) == 2


def test_a_disk_without_room_is_named_as_the_download_starts(hub, small):
    hub.claimed_sizes[UNET] = 10**15
    with pytest.raises(nbkit.Error, match=f"too full.* 1,000,000,00. MB in {constants.HF_HUB_CACHE}.* MB free"):
        load()
    with pytest.raises(nbkit.Error, match=f"too full.* 1,000,000,000 MB more in {constants.HF_HUB_CACHE}.* MB free"):
        Repository(Address("org/model", None, None), UNET).download(UNET)


def test_a_disk_that_fills_is_named(hub, small, monkeypatch):
    def fill(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shutil, "move", fill)
    with pytest.raises(nbkit.Error, match=r"disk is too full for org/model.*HF_HOME"):
        load()


def test_offline_a_whole_cache_serves_and_a_partial_one_blames_the_connection(hub, small, offline, slept):
    load()
    offline()
    assert load() == small and sum(slept) == 1
    Path(huggingface_hub.hf_hub_download("org/model", UNET, local_files_only=True)).unlink()
    for name in ("org/model", "org/other"):
        with pytest.raises(nbkit.Error, match=f"cannot be reached for {name}. Check the connection"):
            nbkit.load_pipeline(name)


def test_on_kaggle_offline_means_the_switch(hub, offline, caplog, monkeypatch):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    offline()
    with pytest.raises(nbkit.Error, match=r"Internet is off.*Session options"):
        load()
    assert "Internet is off" in retries(caplog)[0]


def test_a_cache_that_cannot_be_written_is_named(hub, small, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "a file" / "hub"))
    with pytest.raises(nbkit.Error, match=r"Cannot write to .*a file.*HF_HOME"):
        load()


def test_a_single_file_is_retried_and_then_serves_offline(hub, model, configure, offline):
    hub.folders["org/files"] = folder = model("sd1", seed=1) / "vae"
    name = "diffusion_pytorch_model.safetensors"
    # The first GET is for the header, which no cut touches.
    hub.faults += [Fault("HEAD", 1, 503), Fault("GET", 1, 503), Fault("GET", 3, cut_after=1000)]
    config = configure(vae=f"org/files/{name}")
    vae = nbkit.load_pipeline(config).vae.state_dict()
    assert same_bits(vae, load_file(folder / name))
    assert not any(fault.times for fault in hub.faults)
    offline()
    assert same_bits(nbkit.load_pipeline(config).vae.state_dict(), vae)


@pytest.fixture
def dinov2(hub, tmp_path):
    hub.folders[EMBEDDING_MODEL] = folder = tmp_path / "dinov2"
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor().save_pretrained(folder)
    (folder / "pytorch_model.bin").write_text("never wanted")
    return folder


def test_the_likeness_model_is_retried_and_then_serves_offline(hub, dinov2, offline, configure):
    hub.faults += [Fault("GET .*model.safetensors", cut_after=1000), Fault("GET .*model.safetensors", status=503)]
    config = configure(likeness=True, sample_steps=1)
    (sample,) = nbkit.Trainer(config).validate()
    assert sample.likeness is not None and "pytorch_model.bin" not in hub.downloaded
    assert not any(fault.times for fault in hub.faults)
    offline()
    assert nbkit.Trainer(config).validate()[0].likeness == sample.likeness


@pytest.mark.slow
@pytest.mark.each_version
def test_the_captioner_names_the_cause(hub, dinov2, configure):
    config = configure(prompt="sks")
    hub.gated.add(EMBEDDING_MODEL)
    with pytest.raises(nbkit.Error, match="gated, and no token was found"):
        nbkit.write_captions(config, model=EMBEDDING_MODEL)
    hub.gated.clear()
    hub.faults.append(Fault("GET .*model.safetensors", math.inf, 429))
    with pytest.raises(nbkit.Error, match="rate limit"):
        nbkit.write_captions(config, model=EMBEDDING_MODEL)
    hub.faults.clear()
    with pytest.raises(nbkit.Error, match=r"Cannot load .* vision-language model"):
        nbkit.write_captions(config, model=EMBEDDING_MODEL)


def test_a_push_is_retried_and_its_failure_named(hub, configure, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.uploads = tmp_path / "uploads"
    trainer = finished(configure(steps=1))
    hub.faults.append(outage := Fault("POST .*/commit/", math.inf, 429))
    with pytest.raises(nbkit.Error, match=r"rate limit.*the export is in"):
        trainer.push("toy")
    outage.times = 2
    trainer.push("toy")
    assert (hub.folders[f"{OWNER}/toy"] / "README.md").is_file()


@pytest.fixture
def rows(hub, tmp_path, monkeypatch, configure):
    """Call it to count the examples of a dataset on the Hub."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # which asks another host
    name = f"org/{tmp_path.name.replace('_', '-').replace('--', '-')}"
    hub.folders[f"datasets/{name}"] = folder = tmp_path / "rows"
    folder.mkdir()
    (folder / "README.md").write_text("Pictures")
    Image.effect_noise((64, 64), 50).save(folder / "a.png")
    return lambda: len(read_sources(configure(data=name)).examples)


@pytest.mark.parametrize("kind", ["model", "dataset"])
@pytest.mark.parametrize(
    ("token", "message"),
    [
        ("", r"gated, and no token was found.*https://huggingface\.co/(datasets/)?org/.*hf auth login"),
        (STRANGER, r"gated, and your token's account has no access.*https://huggingface\.co/(datasets/)?org/"),
        (NARROW, "token is not allowed to read.*gated repositories"),
        ("hf_mistyped", "refuses your token.*settings/tokens.*variable HF_TOKEN"),
        ("hf_pasted\N{HORIZONTAL ELLIPSIS}", "characters that no token has"),
    ],
    ids=["none", "stranger", "narrow", "mistyped", "malformed"],
)
def test_a_refusal_is_named_and_not_retried(hub, small, rows, monkeypatch, kind, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.gated.update(hub.folders)
    with pytest.raises(nbkit.Error, match=message) as raised:
        load() if kind == "model" else rows()
    assert "hf_" not in str(raised.value) and len(hub.requests) <= 1


@pytest.mark.parametrize("pattern", ["HEAD .*gitattributes", "GET .*/tree/", r"GET .*a\.png"])
def test_a_dataset_is_retried_and_its_failure_named(hub, rows, pattern):
    hub.faults.append(outage := Fault(pattern, math.inf, 503))
    with pytest.raises(nbkit.Error, match="down or overloaded"):
        rows()
    outage.times = 2
    assert rows() == 1 and not outage.times


def test_a_dataset_without_room_is_named(rows, monkeypatch):
    monkeypatch.setattr(datasets.builder, "has_sufficient_disk_space", lambda *_, **__: False)
    with pytest.raises(nbkit.Error, match="disk is too full for datasets/org/"):
        rows()


def test_a_cached_dataset_serves_while_the_hub_is_down(hub, rows, slept):
    rows()
    hub.faults.append(Fault(".", math.inf, 503))
    assert rows() == 1 and sum(slept) == 1


class Vault:
    """The notebook's secrets. `answer` is the token, or the exception that asking raises."""

    def __init__(self):
        self.answer, self.asked = self.SecretNotFoundError(), 0

    class Error(Exception):
        pass

    class SecretNotFoundError(Error):
        pass

    class NotebookAccessError(Exception):
        pass

    def get(self, name):
        assert name == "HF_TOKEN"
        self.asked += 1
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer

    get_secret = get


@pytest.fixture(params=["Colab", "Kaggle"])
def vault(request, monkeypatch):
    vault = Vault()
    if request.param == "Kaggle":
        monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
        vault.remedy = "Add-ons > Secrets"
        contents = {"kaggle_secrets": {"UserSecretsClient": lambda: vault}}
    else:
        monkeypatch.setattr("huggingface_hub.utils._runtime._is_google_colab", True)
        vault.remedy = "Notebook access"
        userdata = {name: getattr(vault, name) for name in ("get", "SecretNotFoundError", "NotebookAccessError")}
        contents = {
            "google.colab": {},
            "google.colab.userdata": userdata,
            "google.colab.errors": {"Error": Vault.Error},
        }
    for name, attributes in contents.items():
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        vars(module).update(attributes)
    return vault


@pytest.mark.filterwarnings("error:(?s).*restart")
@pytest.mark.parametrize("before", [Vault.SecretNotFoundError(), Vault.NotebookAccessError(), "hf_mistyped"])
def test_a_secret_that_is_added_granted_or_corrected_needs_no_restart(hub, small, vault, before):
    hub.gated.add("org/model")
    vault.answer = before
    with pytest.raises(nbkit.Error) as raised:
        load()
    vault.answer, vault.asked = f"{TOKEN}\n", 0
    assert load() == small
    assert vault.asked == 1 and vault.remedy in str(raised.value)


@pytest.mark.slow
@pytest.mark.each_version
def test_a_secret_that_worked_serves_datasets_and_push_with_the_browser_closed(
    hub, small, rows, vault, configure, tmp_path
):
    hub.gated.update(hub.folders)
    hub.uploads = tmp_path / "uploads"
    with pytest.raises(nbkit.Error, match="gated"):
        rows()
    vault.answer = TOKEN
    trainer = nbkit.Trainer(configure(model="org/model", allow_cpu=True))
    for vault.answer in ("hf_mistyped", Vault.Error("timed out")):
        with pytest.raises(nbkit.Error):
            nbkit.load_pipeline("org/misspelt")
    assert rows() == 1
    assert trainer.push("toy").endswith(f"{OWNER}/toy")
    files = [path for top in (tmp_path, Path(constants.HF_HOME)) for path in top.rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in path.read_bytes() for path in files) and TOKEN not in os.environ.values()


@pytest.mark.parametrize("place", ["variable", "login"])
def test_the_users_own_token_outranks_the_secret(hub, small, vault, monkeypatch, tmp_path, place):
    if is_colab() and huggingface_hub.__version__.startswith("1.11."):
        pytest.skip("this release, which is Kaggle's, reads Colab's secret first")
    hub.gated.add("org/model")
    vault.answer = STRANGER
    if place == "variable":
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    else:
        (tmp_path / "token").write_text(TOKEN)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    read_configs()
    assert not vault.asked
