"""Retries, resuming, the cause of a failure and the token, against the stand-in for the Hub."""

import errno
import math
import os
import shutil
import signal
import socket
import sys
import threading
import types
from dataclasses import replace
from pathlib import Path

import datasets
import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.data.reading import read_sources
from nbkit.events import Progress, redirected
from nbkit.runtime import is_colab
from nbkit.trainer import Trainer
from nbkit.training.validation import LIKENESS_MODEL
from tests.support.checks import finished, same_bits
from tests.support.hub import NARROW, OWNER, STRANGER, TOKEN, Fault, Hub

UNET = "unet/diffusion_pytorch_model.safetensors"
GET_UNET, MB = f"GET .*{UNET}", 10**6


@pytest.fixture(autouse=True)
def slept(monkeypatch):
    """The seconds that were to be waited. A wait of huggingface_hub's own is skipped too."""
    monkeypatch.setattr("nbkit.network.sleep", (seconds := []).append)
    monkeypatch.setattr("huggingface_hub.utils._http.time", types.SimpleNamespace(sleep=lambda _: None))
    return seconds


@pytest.fixture(autouse=True)
def fresh_kernel(monkeypatch):
    """With no memory of a secret."""
    monkeypatch.setattr("nbkit.network._secrets", {})
    monkeypatch.setattr("huggingface_hub.utils._auth._IS_GOOGLE_COLAB_CHECKED", False)
    monkeypatch.setattr("huggingface_hub.utils._auth._GOOGLE_COLAB_SECRET", None)
    monkeypatch.delenv("HF_TOKEN", raising=False)


@pytest.fixture
def unet(hub, model_copy):
    """Of org/model. A tensor that nothing reads makes it several megabytes long, for the bar.

    It compresses, so that Xet's count of bytes transferred lags its count of bytes written.
    """
    hub.folders["org/model"] = folder = model_copy("sd1")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / UNET).items()}
    save_file(tensors | {"padding": torch.randint(9, [1_500_000]).float()}, folder / UNET, {"format": "pt"})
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


def bar(events):
    return [event.done for event in events if getattr(event, "task", "") == f"Downloading {UNET}"]


def retries(caplog):
    return [record.message for record in caplog.records if record.name == "nbkit"]


def interrupt_a_download(hub, after):
    hub.faults += [Fault(GET_UNET, cut_after=after), Fault(GET_UNET, times=math.inf, status=503)]
    with pytest.raises(nbkit.Error, match="down or overloaded"):
        load()
    hub.faults.clear()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Fault("HEAD .*model_index", 2, 502), "down or overloaded (HTTP 502"),
        (Fault("GET /api/", 2, 500), "down or overloaded (HTTP 500"),
        (Fault(GET_UNET, 2, 503), "down or overloaded (HTTP 503"),
        (Fault(GET_UNET, 2, 429), "rate limit"),
        (Fault(GET_UNET, 2, cut_after=0), "connection dropped"),
        (Fault(GET_UNET, 2), "connection timed out"),
    ],
)
def test_a_temporary_fault_is_retried_in_sight(hub, unet, caplog, monkeypatch, fault, cause):
    if "timed out" in cause:
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    hub.faults.append(replace(fault))
    assert load() == unet
    first, second = [line for line in retries(caplog) if cause in line][:2]
    assert first.endswith("Retry 1 of 6 in 1 s.") and second.endswith("Retry 2 of 6 in 2 s.")


@pytest.mark.parametrize("headers", [{"Retry-After": "70"}, {"RateLimit": '"resolvers";r=0;t=70'}])
def test_the_waits_grow_and_obey_the_server(hub, unet, slept, headers):
    hub.faults += [Fault(GET_UNET, 3, 500), Fault(GET_UNET, 1, 429, headers)]
    assert load() == unet
    assert sum(slept) == 1 + 2 + 4 + 70


@pytest.mark.parametrize(
    ("fault", "message", "tries"),
    [
        (Fault(GET_UNET, math.inf, 503), r"down or overloaded \(HTTP 503.*status\.huggingface\.co", 7),
        (Fault(GET_UNET, math.inf, 429), "rate limit.*higher limit.*hf auth login", 7),
        (Fault(GET_UNET, math.inf, 429, {"Retry-After": "3600"}), "rate limit.*again in 60 min", 1),
        (Fault(GET_UNET, math.inf, cut_after=0), "connection dropped.*run this again", 7),
        (Fault(GET_UNET, math.inf, 400), "HTTP 400", 1),
        (Fault("GET /api/", math.inf, 500), "down or overloaded", 7),
        (Fault("HEAD .*model_index", math.inf, 200), "other than Hugging Face answered", 1),
    ],
)
def test_a_fault_that_lasts_is_named(hub, unet, fault, message, tries):
    hub.faults.append(fault := replace(fault, times=100))
    with pytest.raises(nbkit.Error, match=message):
        load()
    assert 100 - fault.times == tries


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_download_survives_more_cuts_than_retries_and_the_bar_only_rises(hub, unet, events, ignores_ranges):
    hub.ignores_ranges = ignores_ranges
    for number in range(1, 9):
        hub.faults.append(Fault(GET_UNET, cut_after=MB // 2 * (number if ignores_ranges else 1)))
    assert load() == unet
    assert bar(events) == list(range(math.ceil(len(unet) / MB) + 1))
    assert ignores_ranges or hub.sent[UNET] == len(unet)


def test_the_next_run_fetches_only_the_rest(hub, unet, events):
    interrupt_a_download(hub, after=3 * MB + 1)
    events.clear()
    assert load() == unet
    assert (hub.sent[UNET], bar(events)[0]) == (len(unet), 3)


@pytest.mark.parametrize("length", [3 * MB, 9 * MB])
def test_a_damaged_partial_file_is_fetched_again(hub, unet, events, length):
    interrupt_a_download(hub, after=MB)
    (partial,) = Path(constants.HF_HUB_CACHE).rglob("*.incomplete")
    partial.write_bytes(bytes(length))
    events.clear()
    assert load() == unet
    assert bar(events) == sorted(bar(events))


def test_what_huggingface_hub_has_downloaded_is_not_fetched_again(hub, unet, tmp_path):
    huggingface_hub.hf_hub_download("org/model", UNET)
    hub.folders["org/model"] = shutil.copytree(hub.folders["org/model"], tmp_path / "a later commit")
    assert load() == unet and hub.sent[UNET] == len(unet)


def test_a_redirect_to_storage_keeps_the_range_and_drops_the_token(hub, unet, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with Hub() as storage:
        storage.folders = hub.folders
        storage.faults.append(Fault(GET_UNET, cut_after=MB))
        hub.faults.append(Fault(GET_UNET, math.inf, 302, {"Location": f"{storage.url}/org/model/resolve/main/{UNET}"}))
        try:
            assert load() == unet
        finally:
            storage.shutdown()
    assert storage.sent[UNET] == len(unet)
    assert (hub.authorizations, storage.authorizations) == ({f"Bearer {TOKEN}"}, {None})


def test_under_xet_the_bar_only_rises(hub, unet, xet, events):
    assert load() == unet and not hub.sent[UNET]
    assert bar(events) == sorted(bar(events)) and bar(events)[-1] == math.ceil(len(unet) / MB)


def test_xet_resumes_too(hub, unet, xet, events):
    hashes, hub.xet_hashes = hub.xet_hashes, {}
    interrupt_a_download(hub, after=3 * MB + 1)
    hub.xet_hashes = hashes
    events.clear()
    assert load() == unet
    assert (hub.sent[UNET], bar(events)[0]) == (3 * MB + 1, 3)


@pytest.mark.parametrize("status", [404, None])
def test_http_takes_over_when_xet_fails_or_stalls(hub, unet, xet, monkeypatch, status):
    monkeypatch.setattr("nbkit.loading.download.XET_TIMEOUT", 0.5)
    hub.xet_url = f"{hub.url}/storage"
    hub.faults.append(Fault("/storage/", math.inf, status))
    threads = set(threading.enumerate())
    assert load() == unet and hub.sent[UNET] == len(unet)
    # One that was left waiting for Xet would keep Python from exiting.
    for thread in set(threading.enumerate()) - threads:
        if not thread.daemon:
            thread.join(30)
            assert not thread.is_alive()


def test_stop_ends_a_wait_within_a_run(hub, configure, slept):
    """There the first Stop only leaves a request. The likeness model is fetched when the first sample is drawn."""
    hub.faults.append(Fault("dinov2", math.inf, 429, {"Retry-After": "300"}))

    def press_stop(event):
        if event == Progress("Waiting to retry", 2, 300):
            signal.raise_signal(signal.SIGINT)

    trainer = Trainer(configure(likeness=True, sample_every=1, sample_steps=1))
    with redirected(press_stop):
        trainer.run()
    assert not trainer.finished and sum(slept) == 2


def test_stop_keeps_what_has_arrived(hub, unet):
    def press_stop(event):
        if bar([event]) == [2]:
            raise KeyboardInterrupt

    with redirected(press_stop), pytest.raises(KeyboardInterrupt):
        load()
    with redirected((events := []).append):
        assert load() == unet and bar(events)[0] == 2


def test_a_disk_without_room_is_named_before_the_download(hub, unet, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2 * MB))
    needed = math.ceil(len(unet) / MB)
    with pytest.raises(nbkit.Error, match=f"too full.* {needed} MB more in {constants.HF_HUB_CACHE}.* 2 MB free"):
        load()
    assert not hub.sent[UNET]


def test_a_disk_that_fills_is_named_and_the_download_carries_on_later(hub, unet):
    def fill(event):
        if bar([event]) == [2]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with redirected(fill), pytest.raises(nbkit.Error, match=r"disk is too full for org/model.*HF_HOME"):
        load()
    with redirected((events := []).append):
        assert load() == unet and bar(events)[0] == 2


def test_offline_a_whole_cache_serves_and_a_partial_one_blames_the_connection(hub, unet, offline, slept):
    load()
    offline()
    assert load() == unet and sum(slept) == 1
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


def test_a_cache_that_cannot_be_written_is_named(hub, unet, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "a file" / "hub"))
    with pytest.raises(nbkit.Error, match=r"Cannot write to .*a file.*HF_HOME"):
        load()


def test_a_single_file_is_resumed_and_then_serves_offline(hub, model, configure, offline):
    hub.folders["org/files"] = folder = model("sd1", seed=1) / "vae"
    name = "diffusion_pytorch_model.safetensors"
    # The first GET is for the header, which no cut touches.
    hub.faults += [Fault("HEAD", 1, 503), Fault("GET", 1, 503), Fault("GET", 3, cut_after=1000)]
    config = configure(vae=f"org/files/{name}")
    vae = nbkit.load_pipeline(config).vae.state_dict()
    assert same_bits(vae, load_file(folder / name))
    assert hub.sent[name] == (folder / name).stat().st_size and len(hub.downloaded) > 1
    offline()
    assert same_bits(nbkit.load_pipeline(config).vae.state_dict(), vae)


@pytest.fixture
def dinov2(hub, tmp_path):
    hub.folders[LIKENESS_MODEL] = folder = tmp_path / "dinov2"
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor().save_pretrained(folder)
    (folder / "pytorch_model.bin").write_text("never wanted")
    return folder


def test_the_likeness_model_is_resumed_and_then_serves_offline(hub, dinov2, offline, configure):
    hub.faults += [Fault("GET .*model.safetensors", cut_after=1000), Fault("GET .*model.safetensors", status=503)]
    config = configure(likeness=True, sample_steps=1)
    (sample,) = nbkit.Trainer(config).validate()
    assert sample.likeness is not None and "pytorch_model.bin" not in hub.downloaded
    assert hub.sent["model.safetensors"] == (dinov2 / "model.safetensors").stat().st_size
    offline()
    assert nbkit.Trainer(config).validate()[0].likeness == sample.likeness


def test_the_captioner_names_the_cause(hub, dinov2, configure):
    config = configure(prompt="sks")
    hub.gated.add(LIKENESS_MODEL)
    with pytest.raises(nbkit.Error, match="gated, and no token was found"):
        nbkit.write_captions(config, model=LIKENESS_MODEL)
    hub.gated.clear()
    hub.faults.append(Fault("GET .*model.safetensors", math.inf, 429))
    with pytest.raises(nbkit.Error, match="rate limit"):
        nbkit.write_captions(config, model=LIKENESS_MODEL)
    hub.faults.clear()
    with pytest.raises(nbkit.Error, match=r"Cannot load .* vision-language model"):
        nbkit.write_captions(config, model=LIKENESS_MODEL)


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
def test_a_refusal_is_named_and_not_retried(hub, unet, rows, monkeypatch, kind, token, message):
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
def test_a_secret_that_is_added_granted_or_corrected_needs_no_restart(hub, unet, vault, configure, before):
    hub.gated.add("org/model")
    vault.answer = before
    with pytest.raises(nbkit.Error) as raised:
        nbkit.Trainer(configure(model="org/model", allow_cpu=True))
    vault.answer, vault.asked = f"{TOKEN}\n", 0
    assert nbkit.Trainer(configure(model="org/model", allow_cpu=True)).step().step == 1
    assert vault.asked == 1 and vault.remedy in str(raised.value)


def test_a_secret_that_worked_serves_datasets_and_push_with_the_browser_closed(
    hub, unet, rows, vault, configure, tmp_path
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
def test_the_users_own_token_outranks_the_secret(hub, unet, vault, monkeypatch, tmp_path, place):
    if is_colab() and huggingface_hub.__version__.startswith("1.11."):
        pytest.skip("this release, which is Kaggle's, reads Colab's secret first")
    hub.gated.add("org/model")
    vault.answer = STRANGER
    if place == "variable":
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    else:
        (tmp_path / "token").write_text(TOKEN)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    assert load() == unet and not vault.asked
