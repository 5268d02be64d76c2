"""Long waits show their progress, and one of days is refused."""

import pytest

import nbkit
from nbkit.events import Progress, redirected
from tests.support.checks import edit_json, suffixes


def test_every_long_phase_reports_from_its_start_to_its_end(configure, model, hub):
    hub.folders["org/model"] = model("sd1")
    config = configure(model="org/model", steps=1, sample_every=1, class_prompt="a toy", class_images=2)
    with redirected((events := []).append):
        nbkit.Trainer(config).run()
    tasks = {}
    for event in events:
        if isinstance(event, Progress):
            tasks.setdefault(event.task, []).append(event)
    assert tasks.keys() >= {
        "Downloading unet/diffusion_pytorch_model.safetensors",
        "Loading the unet",
        "Encoding text (text_encoder)",
        "Encoding images",
        "Generating class images",
        "Measuring the validation loss",
        "Generating samples",
    }
    assert [task for task, (first, *_) in tasks.items() if first.done or not tasks[task][-1].has_ended] == []
    # It moves within a picture, too.
    assert len({event.done for event in tasks["Generating samples"]}) > 3


def test_a_real_model_without_a_gpu_is_refused_before_its_weights_download(configure, model_copy, hub, tmp_path):
    hub.folders["org/real"] = folder = model_copy("sd1")
    edit_json(folder / "unet/config.json", block_out_channels=[640, 1280])
    with pytest.raises(nbkit.Error, match=r"There is no GPU here.*Change runtime type.*allow_cpu"):
        nbkit.Trainer(configure(model="org/real"))
    assert suffixes(hub.downloaded) == {".json"} and not (tmp_path / "run").exists()


def test_a_notebook_only_prepares_unless_the_cpu_is_allowed(configure, model, hub, monkeypatch):
    hub.folders["org/model"] = model("sd1")
    monkeypatch.setattr("nbkit.training.setup.REAL_PARAMETERS", 0)
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    for name in ("org/model", model("sd1")):
        with pytest.raises(nbkit.Error, match="Settings > Accelerator"):
            nbkit.Trainer(configure(model=name))
    assert not any(name.startswith("unet/diffusion") for name in hub.downloaded)
    assert nbkit.Trainer(configure(model="org/model", allow_cpu=True)).step().step == 1
