"""What earlier releases stored still opens. Each test writes the older form itself, or takes it from `format-1`.

The form's use of the older uploads, and a single file's left-out blocks, are also tested whole, in their own folders.
"""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import nbkit
from nbkit.adapters.lora_file import read_lora
from nbkit.storage import migrations
from nbkit.storage.checkpoints import read_checkpoint
from nbkit.storage.checksummed import ChecksummedFile, StoredTensors, read_verified, write_verified
from nbkit.storage.inputs import upload_at
from nbkit.storage.samples import png_of, read_samples
from nbkit.training.suggestion import validation_losses
from tests.support.checks import checkpoints_in, finished, same_bits, snapshot
from tests.support.pictures import encoded, halves, read, write

(FORMAT_1,) = Path(__file__).with_name("format-1").glob("checkpoints/*")
PNG = [encoded(halves(mark)) for mark in range(3)]


def rewrite(path, change):
    tensors, details = read_verified(path)
    write_verified(path, *change(dict(tensors), details))


def without(mapping, *names):
    assert mapping.keys() >= {*names}
    return {name: value for name, value in mapping.items() if name not in names}


@pytest.mark.slow
def test_the_first_checkpoint_that_was_ever_stored_opens_whole_and_carries_on(tmp_path):
    run = shutil.copytree(FORMAT_1.parents[1], tmp_path / "run")
    trainer = nbkit.Trainer(config := nbkit.Config(**read_verified(FORMAT_1)[1]["config"], output=run))
    assert trainer.global_step == 2
    assert same_bits(
        {f"weights/{name}": item for name, item in trainer.weights().items()},
        {name: item for name, item in load_file(FORMAT_1).items() if name.startswith("weights/")},
    )
    trainer.run()
    # The file was written on another processor, so its first two steps may differ by rounding.
    straight = finished(config.replace(output=tmp_path / "straight"))
    found, expected = (dict(read_verified(each.save())[0]) for each in (trainer, straight))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("given", "is_edit"),
    [
        ({}, False),
        ({"references": "before"}, True),
        ({"concepts": [{"data": "demo", "references": "before"}]}, True),
    ],
)
def test_an_older_checkpoint_has_every_detail_and_every_setting(tmp_path, given, is_edit):
    path, stored = Path(shutil.copy(FORMAT_1, tmp_path)), read_verified(FORMAT_1)[1]
    assert stored.keys().isdisjoint({"commits", "configs", "base_weights"})
    rewrite(path, lambda tensors, details: (tensors, details | {"config": details["config"] | given}))
    details = read_checkpoint(path).details
    assert (details.commits, details.configs, details.base_weights) == ({}, {}, "full")
    assert details.settings.keys() >= nbkit.Config.model_fields.keys() - {"output"}
    assert "concepts" not in stored["settings"] and details.settings["concepts"] == []
    assert details.settings.items() >= stored["settings"].items()
    assert details.settings.get("has_references", False) == is_edit


def test_weights_that_a_checkpoint_left_out_start_afresh_with_a_warning(configure, saved_run, capsys):
    (path,) = checkpoints_in(saved_run(until=1))
    weights = StoredTensors(ChecksummedFile(path), "weights/")
    name = next(name for name in weights if ".lora_B." in name and weights[name].any())
    rewrite(path, lambda tensors, details: (without(tensors, f"weights/{name}"), details))
    assert not nbkit.Trainer(configure()).weights()[name].any()
    assert f"left out part of the model, which is used and trained from now on: {name}." in capsys.readouterr().out


@pytest.mark.parametrize("given", [{}, {"likeness": False, "unmasked_weight": 0, "variants": 4}], ids=["none", "same"])
def test_a_run_from_before_preservation_carries_on_as_it_began(configure, saved_run, straight_weights, capsys, given):
    def as_it_was_stored(tensors, details):
        # A setting that was given at its default was not recorded as given.
        config = without(details["config"], "preservation", "variants")
        settings = without(details["settings"], "preservation", "slider") | {"likeness": False, "unmasked_weight": 0.0}
        return tensors, details | {"config": config, "settings": settings}

    then = {"shuffle_tags": True, "preservation": 0, "variants": 4}
    rewrite(*checkpoints_in(run := saved_run(until=1, **then)), as_it_was_stored)
    trainer = finished(configure(data=nbkit.Review(run).config.data, shuffle_tags=True, **given))
    assert (trainer._data.hparams.preservation, trainer._data.hparams.variants) == (0, 4)
    assert "Since step" not in capsys.readouterr().out and same_bits(trainer.weights(), straight_weights(**then))


def test_a_resumed_run_keeps_the_older_name_of_its_validation_set_and_so_one_curve(model, tmp_path):
    older = "0b6e3564"  # What 72704e6 calls this run's.
    data = write(tmp_path / "photos", {"a.png": encoded(Image.new("RGB", (32, 32), "red"))})
    small = {"prompt": "toy", "resolution": 16, "steps": 2, "rank": 1, "sample_every": 2, "sample_steps": 1}
    config = nbkit.Config(
        model=model("sd1"), data=data, output=tmp_path / "run", min_snr_gamma=5, masks="none", **small
    )
    nbkit.Trainer(config).run(steps=1)
    for path in (tmp_path / "run/samples").iterdir():
        (sample,) = read_samples([path])
        assert sample.validation_set != older
        path.write_bytes(png_of(replace(sample, validation_set=older)))
    assert list(validation_losses(finished(config).gallery)) == [0, 2]


@pytest.mark.parametrize(
    ("stored", "scheduler"),
    [({"lcm": True}, "LCMScheduler"), ({"settings": {"lcm": True}}, "LCMScheduler"), ({"lcm": False}, None)],
)
def test_an_older_export_names_its_scheduler(tmp_path, stored, scheduler):
    tensors = {f"unet.mid_block.to_v.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}
    save_file(tensors, path := tmp_path / "lora.safetensors", {"nbkit": json.dumps(stored)})
    assert read_lora(path).scheduler == scheduler


def test_drops_that_were_listed_by_name_leave_the_other_copy(tmp_path):
    data = write(tmp_path / "photos", {"a.png": PNG[0], "b.png": PNG[1], "c.png": PNG[2], "c2.png": PNG[2]})
    dropped = [
        f"photos/{name} {hashlib.sha256((data / name).read_bytes()).hexdigest()[:12]}" for name in ("b.png", "c.png")
    ]
    run = write(tmp_path / "run", {"dropped.json": json.dumps(dropped)})
    assert [example.name for example in read(data, output=run).examples] == ["a.png", "c2.png"]


def test_caption_files_within_a_run_apply_by_name_and_follow_a_branch(tmp_path):
    data = write(tmp_path / "photos", {"a.png": PNG[0], "a.txt": "own", "day/b.png": PNG[1], "c.png": PNG[2]})
    files = {"a.txt": "uploaded", "metadata.csv": "file_name,text\nb.png,listed"}
    write(tmp_path / "run/uploads/captions", files)
    for places in ({"output": tmp_path / "run"}, {"output": tmp_path / "branch", "branch_from": tmp_path / "run"}):
        assert [example.caption for example in read(data, **places).examples] == ["uploaded", None, "listed"]


def test_uploads_within_a_run_follow_it_to_another_name(tmp_path):
    old, new = write(tmp_path / "old", {"uploads/photos/a.png": PNG[0]}), tmp_path / "new"
    location, before = str(old / "uploads/photos"), snapshot(old)
    migrations.remove_copied_uploads(old, new)
    assert snapshot(old) == before
    migrations.copy_own_uploads(old, new)
    migrations.remove_copied_uploads(old, new)
    assert snapshot(new) == before and not snapshot(old)
    assert migrations.with_own_upload_moved(location, old, new) == upload_at(location, new) == f"{new}/uploads/photos"


@pytest.mark.parametrize(("kind", "name"), [("", "not-begun.toml"), ("lcm", "not-begun-lcm.toml")])
def test_an_unstarted_runs_file_goes_only_once_it_is_adopted(tmp_path, kind, name):
    def refuse(*_):
        raise nbkit.Error("Drive is full")

    edited_at, adopted = (write(tmp_path, {name: 'output = "toy"\nrank = 8\n'}) / name).stat().st_mtime, []
    migrations.adopt_unstarted_run(tmp_path, kind, refuse)
    for _ in range(2):
        migrations.adopt_unstarted_run(tmp_path, kind, lambda *run: adopted.append(run))
    assert adopted == [("toy", {"rank": 8}, edited_at)]
