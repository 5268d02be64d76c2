"""Runs that are kept in a bucket, through the real huggingface_hub and hf_xet, on machines that share nothing else."""

import json
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import nbkit
from nbkit import events
from nbkit.notebook.dashboard import Dashboard
from nbkit.storage.files import write_file
from nbkit.storage.uploader import uploader_of
from tests.support.checks import files_that_hold, finished, on_forward, same_bits
from tests.support.forms import captions_of, preview_of, type_caption
from tests.support.hub import NARROW, TOKEN, Fault
from tests.support.widgets import fill_in, picture, restart, text_of, upload


@pytest.fixture
def bucket(hub, machines):
    machines("first")
    return hub.buckets["someone/runs"]


@pytest.fixture
def paused(machines, bucket, configure):
    """A trainer at step 4 of 6 on the first machine."""
    trainer = nbkit.Trainer(configure(output=machines("first") / "toy", checkpoint_every=2, sample_every=2))
    trainer.run(steps=4)
    return trainer


def steps_in(bucket):
    return [int(name.split("-")[1]) for name in bucket.names("/checkpoints/")]


def safe_checkpoint(action):
    dashboard = Dashboard()
    with events.redirected(dashboard.take):
        action()
    return dict(dashboard._facts(dashboard._status))["Safe checkpoint"], dashboard.text()


def test_another_machine_fetches_only_what_it_needs_and_ends_on_the_same_bits(
    machines, bucket, paused, photos, straight_weights, tmp_path, capsys
):
    paused.export()
    nbkit.flush_drive()
    shutil.rmtree(photos)
    restart()
    runs = machines("second")
    assert {name.rpartition("/")[2] for name in bucket.fetched} == {"nbkit.toml", "copies.json"}
    form = nbkit.Form()
    assert "toy: resuming at step 4 of 6" in text_of(form)

    trainer = finished(form.config)
    assert same_bits(trainer.weights(), straight_weights())
    assert trainer.gallery.steps == [0, 2, 4, 6]
    large = [name for name in bucket.fetched if name.split("/")[1] in ("checkpoints", "snapshots", "exports")]
    assert len(large) == 1 and "checkpoints/step-000004" in large[0]
    assert "not the images" not in capsys.readouterr().out
    assert trainer.export(step=2).parent == runs / "toy/exports"
    assert not files_that_hold(TOKEN, tmp_path)


def test_pruned_checkpoints_leave_the_bucket_even_if_another_machine_wrote_them(machines, bucket, paused):
    assert steps_in(bucket) == [2, 4]
    trainer = nbkit.Trainer(paused.config.replace(output=machines("second") / "toy", steps=12, sample_every=0))
    while not trainer.finished:
        trainer.run(steps=2)
    assert steps_in(bucket) == [8, 10, 12] and len(bucket.names("receipts")) == 1
    # The first machine still has its copies, and must not bring them back.
    runs = machines("first")
    nbkit.flush_drive()
    assert steps_in(bucket) == [8, 10, 12] and not list(runs.glob("toy/checkpoints/*"))


@pytest.mark.parametrize(
    "fault",
    [
        Fault("buckets", math.inf, 500),
        Fault("buckets", math.inf, 429),
        Fault("/batch", math.inf, cut_after=0),
        Fault("/cas/", math.inf, 503),
        None,
    ],
    ids=["down", "rate limit", "dropped", "storage down", "quota"],
)
def test_training_goes_on_through_a_fault_and_only_a_confirmed_checkpoint_is_safe(hub, bucket, paused, fault):
    hub.faults, bucket.quota = ([fault], math.inf) if fault else ([], bucket.size)
    safe, said = safe_checkpoint(paused.run)
    assert paused.finished and safe == "step 4; step 6 is not uploaded yet"
    assert "DO NOT END THIS RUNTIME" in said and ("is full" in said) == (not fault)

    hub.faults, bucket.quota = [], math.inf
    assert safe_checkpoint(paused.run)[0] == "step 6" and steps_in(bucket)[-1] == 6


def test_the_last_confirmed_checkpoint_outlives_any_number_that_do_not_arrive(hub, bucket, paused):
    trainer = nbkit.Trainer(paused.config.replace(steps=12, checkpoint_every=1, sample_every=0))
    hub.faults = [Fault("/cas/", math.inf, 503)]
    trainer.run()
    assert steps_in(bucket) == [4]


def test_an_outage_never_reads_as_no_run(hub, machines, paused, configure, monkeypatch, tmp_path):
    restart()
    runs = machines("second")
    hub.faults = [Fault("buckets", math.inf, 503)]
    assert "toy (step 4 of 6)" in map(str, nbkit.notebook.runs.Runs(runs).summaries())
    for attempt in (
        lambda: nbkit.Trainer(paused.config.replace(output=runs / "toy")),
        lambda: nbkit.Trainer(configure(output=runs / "maybe-made-since")),
        lambda: nbkit.Review(runs / "toy"),
        lambda: machines("third"),
    ):
        with pytest.raises(nbkit.Error, match="down or overloaded"):
            attempt()
    # A machine that has the run carries on.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    assert finished(paused.config).global_step == 6


def test_a_call_that_hangs_is_given_up_and_repeated(hub, machines, bucket, monkeypatch):
    monkeypatch.setattr("nbkit.storage.bucket.SECONDS_A_CALL", 0.5)
    runs = machines("first")
    hub.faults = [Fault("/batch")]
    write_file(runs / "note.json", b"{}")
    assert uploader_of(runs).wait(5) and bucket["note.json"] == b"{}"


def test_a_trainer_stops_when_another_machine_has_taken_over(machines, bucket, paused, monkeypatch, tmp_path):
    nbkit.Trainer(paused.config.replace(output=machines("second") / "toy"))
    nbkit.flush_drive()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    monkeypatch.setattr("nbkit.training.saving.SECONDS_BETWEEN_POLLS", 0)
    with on_forward(1, lambda: uploader_of(paused._run.path).wait()), pytest.raises(nbkit.Error, match="newer trainer"):
        time.sleep(0.1)
        paused.run()
    nbkit.flush_drive()
    assert steps_in(bucket)[-1] == 4


def test_what_was_entered_in_the_form_is_there_on_the_next_machine(machines, bucket, monkeypatch):
    monkeypatch.setattr("nbkit.notebook.parts.DOUBLE_CLICK_SECONDS", 0)
    restart()
    upload(form := nbkit.Form(), [("a.png", picture("red")), ("b.png", picture("blue"))])
    fill_in(form, prompt="a sks toy")
    type_caption(preview_of(form), "b.png", "a blue sks toy")
    nbkit.flush_drive()
    fill_in(form, output="toy")
    nbkit.flush_drive()
    assert not bucket.names("my-run")

    restart()
    runs = machines("second")
    config = nbkit.Form().config
    assert config.output == str(runs / "toy")
    assert captions_of(config) == {"a.png": "a sks toy", "b.png": "a blue sks toy"}
    restart()


def test_a_run_on_drive_is_carried_over_once_with_its_photos(
    machines, bucket, drive, configure, photos, straight_weights
):
    (photos / "diary.docx").write_text("none of the run's business")
    nbkit.Trainer(configure(output=drive.top / "nbkit/toy")).run(steps=3)
    (added := drive.top / "added").mkdir()
    (added / "later.png").write_bytes(picture("red"))
    (drive.top / "nbkit/toy/form.json").write_text(json.dumps({"data": [str(photos), str(added)]}))
    machines("first", carry_over="toy")
    assert bucket.names("later.png") and steps_in(bucket) == [3] and not bucket.names("diary")
    shutil.rmtree(photos)
    trainer = finished(nbkit.Config.from_file(machines("second") / "toy"))
    assert same_bits(trainer.weights(), straight_weights())
    machines("first", carry_over="toy")
    assert steps_in(bucket) == [3, 6]
    with pytest.raises(nbkit.Error, match="There is no run at"):
        machines("first", carry_over="tyo")


def test_a_public_place_gets_nothing(machines, bucket, monkeypatch):
    monkeypatch.setattr("nbkit.network.LONGEST_WAIT", 0)
    runs, bucket.private = machines("first"), False
    write_file(runs / "photo.png", b"private")
    for attempt in (nbkit.flush_drive, lambda: machines("second")):
        with pytest.raises(nbkit.Error, match="is public"):
            attempt()
    assert not bucket.entries


@pytest.mark.parametrize("token", [NARROW, "hf_" + "x" * 30, ""])
def test_a_token_that_may_not_write_is_refused_at_once(machines, bucket, monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(nbkit.Error, match="It needs write access") as refusal:
        machines("second")
    assert "hf_" not in str(refusal.value)


@pytest.mark.parametrize("name", ["my runs", "a/b/c", "../x", "", None, TOKEN])
def test_a_name_that_is_none_is_refused_before_any_request(hub, name):
    with pytest.raises(nbkit.Error, match="your-name/nbkit") as refusal:
        nbkit.connect_hub(name)
    assert not hub.requests and TOKEN not in str(refusal.value)


def test_files_that_vanish_here_stay_there_and_a_bucket_that_is_made_anew_is_filled_again(
    hub, machines, bucket, paused
):
    names = bucket.names()
    shutil.rmtree(machines("first") / "toy/snapshots")
    nbkit.flush_drive()
    assert bucket.names() == names
    hub.buckets.clear()
    machines("first")
    nbkit.flush_drive()
    assert hub.buckets["someone/runs"].names() == [name for name in names if "/snapshots/" not in name]


def test_a_script_that_ends_waits_for_its_uploads(bucket):
    write = "from nbkit.storage.files import write_file; write_file(runs / 'last.json', b'{}')"
    subprocess.run([sys.executable, "-c", f"import nbkit; runs = nbkit.connect_hub('runs'); {write}"], check=True)
    assert bucket["last.json"] == b"{}"


def test_two_open_notebooks_neither_merge_their_runs_nor_lose_a_caption(machines, bucket, monkeypatch, tmp_path):
    def turn_to(machine):
        nbkit.flush_drive()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))

    restart()
    forms = {machine: machines(machine) and nbkit.Form() for machine in ("first", "second")}
    for machine, form in forms.items():
        turn_to(machine)
        upload(form, [(f"{machine}.png", picture("red" if machine == "first" else "blue"))])
    assert [Path(form.config.output).name for form in reversed(forms.values())] == ["my-run-2", "my-run"]
    for machine in forms:
        turn_to(machine)
        write_file(Path(forms[machine].config.output).parent / "my-run/captions.jsonl", machine.encode())
    nbkit.flush_drive()
    assert [bucket[name] for name in bucket.names("captions")] == [b"second", b"first"]
    restart()


def test_the_same_cell_runs_on_another_machine_and_back_home_the_run_reads_its_own_folder_again(
    machines, paused, photos, monkeypatch, tmp_path
):
    photos.rename(tmp_path / "elsewhere")
    photos.mkdir()
    monkeypatch.chdir(tmp_path)
    nbkit.Trainer(paused.config.replace(data="photos", output=machines("second") / "toy")).run(steps=1)
    (tmp_path / "elsewhere").replace(photos)
    (photos / "new.png").write_bytes(picture("red"))
    assert len(nbkit.read_data(nbkit.Config.from_file(machines("first") / "toy")).examples) == 6


def test_what_only_the_bucket_has_can_be_reviewed_loaded_and_built_on(
    machines, paused, configure, monkeypatch, tmp_path
):
    elsewhere = machines("second")
    runs = machines("first")
    paused.run()
    export = paused.export().relative_to(runs)
    nbkit.Trainer(configure(output=runs / "v1.partial", branch_from=runs / "toy", steps=8))
    nbkit.flush_drive()
    shutil.rmtree(tmp_path / "first/nbkit/hub/runs")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))
    assert nbkit.Review(elsewhere / "toy").global_step == 6
    assert nbkit.load_pipeline(paused.config.model, elsewhere / export).unet.peft_config
    branch = nbkit.Trainer(nbkit.Config.from_file(elsewhere / "v1.partial"))
    assert branch.global_step == 6 and branch.config.branch_from == str(elsewhere / "toy")


def test_a_run_that_is_deleted_there_while_it_trains_comes_back_whole(bucket, paused):
    names = bucket.names("^toy/(samples|nbkit.toml)")
    bucket.apply({"type": "deleteFile", "path": name} for name in bucket.names("^toy/"))
    time.sleep(0.1)
    paused.run()
    assert {*names} < {*bucket.names()}
