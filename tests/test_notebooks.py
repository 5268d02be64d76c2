"""The notebooks in a real kernel: in a checkout, and installed from a wheel or a git URL, in Colab and in Kaggle."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
import pillow_heif
import pytest
from nbclient.exceptions import CellExecutionError, DeadKernelError
from PIL import Image
from safetensors.torch import load_file

import nbkit
from tests.support.checks import distance, finished, same_bits, saved_steps
from tests.support.hub import TOKEN
from tests.support.kernels import (
    NAMES,
    NOT_PREINSTALLED,
    OFFLINE_PIP,
    PROJECT,
    GitHub,
    Machine,
    copy_checkout,
    edit,
    kernel,
    private_repository,
    read,
    up_to,
    write_wheel,
)
from tests.support.t4 import simulated_t4

DEMO_RUNS = {"train_lora": "demo", "finetune": "demo-finetune", "distill_lcm": "demo-lcm", "review": "demo-review"}
KAGGLE = "from tests.support import colab; colab.pretend_kaggle()"


def colab(mount, failure=None):
    return f"from tests.support import colab; colab.pretend_colab({str(mount)!r}, {failure!r})"


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path / "checkout")


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "machine")


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """The folder that `make colab` writes."""
    checkout = copy_checkout(tmp_path_factory.mktemp("packed"))
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", "."]
    subprocess.run(build, cwd=checkout, env=os.environ | OFFLINE_PIP, check=True)
    (wheel,) = checkout.glob("dist/*.whl")
    subprocess.run([sys.executable, "notebooks/embed_wheel.py", wheel, "colab"], cwd=checkout, check=True)
    wheel.unlink()
    return checkout / "colab"


def error_of(running, notebook):
    """The cell at which Run all stops, and its message."""
    with pytest.raises(CellExecutionError) as stopped:
        running.run_all(notebook)
    (cell,) = (cell for cell in notebook.cells if any(out.output_type == "error" for out in cell.get("outputs", [])))
    return f"{cell.id}: {stopped.value.evalue}"


def with_source(source):
    return up_to(without_drive(edit(read("train_lora"), 'SOURCE = ""', f"SOURCE = {source!r}")), "set-up")


def without_drive(notebook):
    return edit(notebook, "WITHOUT_DRIVE = False  # @param", "WITHOUT_DRIVE = True  # @param")


def after_set_up(notebook, code):
    notebook.cells.insert([cell.id for cell in notebook.cells].index("set-up") + 1, nbformat.v4.new_code_cell(code))
    return notebook


def assert_installed(machine):
    def files(package):
        found = (file for file in package.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
        return {file.relative_to(package) for file in found}

    assert files(machine.packages / "nbkit") == files(PROJECT / "nbkit")


def signal_when(running, number, pattern):
    def watch(message):
        if found := re.search(pattern, message):
            running.send_signal(number)
        return bool(found)

    return watch


def assert_exported_and_review_exports_again(running, shown, run, steps):
    assert "Before training" in shown["gallery"] and f"Step {steps}" in shown["gallery"]
    suggested = re.search(r"Suggested: step (\d+)", shown["gallery"])
    assert not (suggested and run.name == DEMO_RUNS["distill_lcm"])
    exports = f"exports/{run.name}-step-{int(suggested[1]) if suggested else steps:06}*"
    assert len(list(run.glob(exports))) == 2

    shutil.rmtree(run / "exports")
    shown = running.run_all(read("review"))
    assert f"Step {steps}" in shown["gallery"] and "no Drive to flush" in shown["flush"]
    assert len(list(run.glob(exports))) == 2


@pytest.mark.slow
class TestInACheckout:
    """These share one kernel, because importing the libraries takes longer than they do."""

    @pytest.fixture(scope="class")
    def shared(self):
        with kernel(PROJECT / "notebooks") as running:
            running.run_all(up_to(read("train_lora"), "set-up"))
            yield running

    @pytest.fixture
    def running(self, shared, tmp_path):
        shared.run(f"%reset -f\nimport os; os.chdir({str(tmp_path)!r})")
        return shared

    @pytest.mark.parametrize("name", ["finetune", "distill_lcm"])
    def test_it_trains_and_exports_and_review_opens_the_run(self, running, tmp_path, name):
        shown = running.run_all(edit(read(name), "nbkit.Form(", "nbkit.Form(steps=3, sample_steps=2, "))
        assert shown["settings"].count("widget-view") == 1 and "<img " in shown["data"]
        assert "step 3 of 3, finished" in shown["train"] and shown["train"].count("display_data") == 1
        assert "no Drive to flush" in shown["flush"]
        assert_exported_and_review_exports_again(running, shown, tmp_path / "runs" / DEMO_RUNS[name], steps=3)

    # test_demo.py distills for the demo's whole length.
    @pytest.mark.parametrize(("name", "steps"), [("train_lora", 400), ("review", 120)])
    def test_untouched_it_runs_its_whole_demo(self, running, tmp_path, name, steps):
        shown = running.run_all(read(name))
        assert "Suggested: step" in shown["gallery"]
        if name != "review":
            assert shown["train"].count("display_data") == 1 and len(shown["train"]) < 200_000
            assert f"finished at step {steps}" in shown["widgets"]
        assert_exported_and_review_exports_again(running, shown, tmp_path / "runs" / DEMO_RUNS[name], steps)

    def test_stop_pauses_and_a_second_run_all_carries_on(self, running):
        def run_all_and_stop(pattern):
            notebook = edit(read("train_lora"), "nbkit.Form(", "nbkit.Form(sample_steps=2, ")
            return running.run_all(notebook, signal_when(running, signal.SIGINT, pattern))

        first = run_all_and_stop(r"step [1-9]\d* of 400, training")
        paused_at = re.search(r"Paused at step (\d+) of 400", first["train"])[1]
        assert "nothing was exported" in first["export"] and f"resuming at step {paused_at} of 400" in first["widgets"]
        assert f"carries on from step {paused_at} of 400" in run_all_and_stop("of 400, training")["train"]

    def test_without_a_gpu_run_all_prepares_and_says_to_switch(self, running, tmp_path, hub, model):
        hub.folders["someone/large"] = model("sd1")
        (run := tmp_path / "runs/toy").mkdir(parents=True)
        (run / "nbkit.toml").write_text('model = "someone/large"\ndata = "demo"\nresolution = 32')
        with pytest.raises(CellExecutionError) as stopped:
            running.run_all(read("train_lora"))
        assert re.fullmatch(r"(?s).*-\s+nbkit.Error: There is no GPU here[^\n]*T4 GPU[^\n]*\s*", str(stopped.value))
        assert list(run.glob("cache/*")) and not any(name.startswith("unet/diffusion") for name in hub.downloaded)


def test_a_failed_mount_stops_run_all_until_the_user_chooses_to_go_without_drive(machine, tmp_path):
    with kernel(
        PROJECT / "notebooks", colab(tmp_path / "drive", ValueError("mount failed")), machine.python
    ) as running:
        error = error_of(running, up_to(read("train_lora"), "set-up"))
        assert re.match(r"drive: .*mount failed.*tick WITHOUT_DRIVE", error)
        # Nor does running the next cell by hand get past it.
        only_set_up = nbformat.v4.new_notebook(cells=up_to(read("train_lora"), "set-up").cells[-1:])
        assert re.match(r"set-up: .*mount failed.*tick WITHOUT_DRIVE", error_of(running, only_set_up))

        running.run("colab_asked = sys.modules['tests.support.colab'].asked; colab_asked.clear()")
        ticked = without_drive(read("train_lora"))
        assert "will be lost" in running.run_all(up_to(ticked, "set-up"))["set-up"]
        assert running.run("print(colab_asked)") == "['HF_TOKEN']"


@pytest.mark.slow
def test_the_colab_copy_has_small_cells_and_installs_only_a_whole_wheel(packed, machine, tmp_path):
    for name in NAMES:
        assert max(len(json.dumps(cell)) for cell in read(name, packed).cells) < 500_000

    with machine.kernel(colab(tmp_path / "drive") + "; asked = colab.asked") as running:
        skipped = up_to(read("train_lora", packed), "set-up")
        skipped.cells = [cell for cell in skipped.cells if cell.id != "wheel-2"]
        assert re.match(r'set-up: The cell "nbkit, part 2 of \d+" has not run', error_of(running, skipped))
        damaged = edit(up_to(read("train_lora", packed), "set-up"), '[2] = """', '[2] = """AAAA')
        assert "is damaged" in error_of(running, damaged)

        running.run("asked.clear()")
        shown = running.run_all(up_to(read("train_lora", packed), "data"))
        assert f"Runs are kept in {tmp_path}/drive/MyDrive/nbkit" in shown["set-up"]
        assert shown["data"].count("<img ") == 6
        assert running.run("print(asked)") == "['Drive', 'HF_TOKEN']"
    assert_installed(machine)


@pytest.mark.slow
def test_the_kaggle_copy_is_small_and_installs_the_attached_wheel(packed, machine, tmp_path):
    assert all((packed / f"kaggle/{name}.ipynb").stat().st_size < 100_000 for name in NAMES)
    (wheel,) = packed.glob("kaggle/*.whl")

    def notebook():
        attached = edit(read("train_lora", packed / "kaggle"), "/kaggle/input", f"{tmp_path}/input")
        return up_to(without_drive(attached), "set-up")

    with machine.kernel(KAGGLE + "; asked = colab.asked") as running:
        assert re.match(
            "drive: .*Set HUB above", error_of(running, up_to(read("train_lora", packed / "kaggle"), "set-up"))
        )
        assert "attach the wheel" in error_of(running, notebook())
        for dataset in ("old", "new"):
            (folder := tmp_path / "input/datasets/someone" / dataset).mkdir(parents=True)
            shutil.copy(wheel, folder)
        assert "Several wheels" in error_of(running, notebook())
        shutil.rmtree(folder.with_name("old"))
        assert "Kaggle keeps" in running.run_all(notebook())["set-up"]
        assert running.run("print(asked)") == "[]"
    assert_installed(machine)


@pytest.mark.slow
def test_a_failed_install_blames_the_internet_only_in_kaggle_with_it_off(machine):
    # The kernel and pip both read this. With the switch on, names resolve, all but the mistyped one.
    (machine.packages / "name_server.pth").write_text("import name_server")
    (machine.packages / "name_server.py").write_text("""
import os, socket
real = socket.getaddrinfo

def getaddrinfo(host, *arguments, **options):
    if host != "127.0.0.1" and (os.environ.get("INTERNET") != "on" or host.endswith(".invalid")):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
    return real("127.0.0.1", *arguments, **options)

socket.getaddrinfo = getaddrinfo
""")
    url = "https://example.invalid/nbkit-0.1.0-py3-none-any.whl"
    with machine.kernel() as running:
        assert "Check SOURCE above" in error_of(running, with_source(url))
        running.run(KAGGLE)
        assert "Internet is off" in error_of(running, with_source(url))
        assert "There is nothing at" in error_of(running, with_source("mistyped.whl"))
        running.run("%env INTERNET=on")
        assert "Check SOURCE above" in error_of(running, with_source(url))


@pytest.mark.slow
def test_it_never_installs_by_name_and_the_published_copy_installs_its_own_commit(machine, tmp_path):
    github = GitHub(tmp_path / "github")
    github.run_workflow().check_returncode()
    (github.checkout / "nbkit/later.py").touch()
    github.push()
    with machine.kernel() as running:
        assert "`published` branch" in error_of(running, with_source(""))
        assert "working/nbkit" in error_of(running, with_source("nbkit"))
        with private_repository() as url:
            error = error_of(running, with_source(url))
        assert "If the repository is private" in error and "ghs_secret" not in error
        running.run_all(up_to(nbformat.reads(github.published("train_lora.ipynb"), 4), "set-up"))
    assert_installed(machine)


@pytest.mark.slow
def test_no_install_replaces_what_the_kernel_has_imported_nor_anything_else_without_need(checkout, machine, tmp_path):
    wheels = tmp_path / "wheels"
    write_wheel(wheels, "pillow", 99)
    for name, needs in {"plugin": "library>=2", "other": "pillow>=99", "extra": "pillow>=99"}.items():
        write_wheel(wheels, name, 1)
        write_wheel(wheels, name, 2, needs)
    write_wheel(wheels, "library", 2)
    shutil.unpack_archive(write_wheel(wheels, "library", 1), machine.packages, "zip")
    shutil.unpack_archive(write_wheel(tmp_path, "debian", "1.1build1"), machine.packages, "zip")

    def set_up_that_needs(*requirements):
        (checkout / "requirements.txt").write_text("\n".join(requirements))
        running.run("sys.path[:] = path; sys.modules.pop('nbkit', None)")
        return up_to(read("train_lora"), "set-up")

    first = "import PIL.Image, sys; path = list(sys.path)"
    with kernel(checkout / "notebooks", first, machine.python, PIP_FIND_LINKS=wheels) as running:
        running.run_all(set_up_that_needs("plugin>=1"))
        assert machine.installed() == {"debian": "1.1build1", "library": "1", "plugin": "1"}
        running.run_all(set_up_that_needs("other>=1", "library>=2"))
        assert machine.installed() == (before := {"debian": "1.1build1", "library": "2", "plugin": "1", "other": "1"})
        assert re.search(r"(?s)a library that is in use.*pillow>=99", error_of(running, set_up_that_needs("extra>=2")))
        assert machine.installed() == before
        running.run(running.run("from nbkit.runtime import how_to_install; print(how_to_install('extra'))"))
        assert machine.installed() == before | {"extra": "1"}


def check_cell(model=""):
    notebook = edit(read("train_lora"), "CHECK = False", "CHECK = True")
    return up_to(edit(notebook, 'CHECK_MODEL = ""', f"CHECK_MODEL = {model!r}"), "check")


@pytest.mark.slow
def test_the_check_cell_streams_and_stops_run_all_if_the_check_fails(checkout, machine, tmp_path):
    # In place of three minutes of checking. It fails unless its first line is seen while it still runs.
    (checkout / "nbkit/__main__.py").write_text("""
import os, sys, time
print("checking", sys.argv[1:], "with the secret:", os.environ.get("HF_TOKEN") == "hf_secret")
deadline = time.monotonic() + 60
while not os.path.exists("seen") and time.monotonic() < deadline:
    time.sleep(0.05)
sys.exit("--model" in sys.argv or not os.path.exists("seen"))
""")

    def watch(message):
        if "checking [" in message:
            (checkout / "notebooks/seen").touch()

    with kernel(checkout / "notebooks", colab(tmp_path / "drive"), machine.python) as running:
        assert running.run_all(up_to(read("train_lora"), "check"))["check"] == "[]"
        assert "checking ['check']" in running.run_all(check_cell(), watch)["check"]
        running.run("sys.modules['tests.support.colab'].secrets['HF_TOKEN'] = 'hf_secret'")
        assert error_of(running, failing := check_cell("someone/model")).startswith("check: The check failed")
        assert "['check', '--model', 'someone/model'] with the secret: True" in str(failing.cells[-1].outputs)
        assert "hf_secret" not in str(failing)


@pytest.mark.parametrize("name", NAMES)
def test_each_is_stored_without_outputs_and_starts_as_the_others_do(name):
    notebook = read(name)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    if name == "review":
        assert "accelerator" not in notebook.metadata and "gpuType" not in notebook.metadata.get("colab", {})
        assert notebook.cells[1:5] == read("train_lora").cells[1:5]
    else:
        assert notebook.metadata.accelerator == "GPU"
        assert notebook.cells[1:7] == read("train_lora").cells[1:7]


def as_from_a_phone(photos, folder):
    """HEIC and WebP files in turn, with no captions."""
    folder.mkdir()
    for number, file in enumerate(file for file in sorted(photos.iterdir()) if file.suffix != ".txt"):
        with Image.open(file) as photo:
            if number % 2:
                photo.save(folder / f"{number:03}.webp")
            else:
                pillow_heif.from_pillow(photo).save(folder / f"{number:03}.heic")
    return folder


@pytest.mark.slow
@pytest.mark.each_version
def test_the_published_notebook_is_killed_on_a_t4_and_a_new_runtime_finishes_its_run(tmp_path, hub, model, photos):
    """It installs from the package index. Set NBKIT_TEST_PHOTOS to train on a folder of your own."""
    github = GitHub(tmp_path / "github")
    github.run_workflow().check_returncode()
    hub.folders["someone/sdxl"] = model("sdxl")
    mount = tmp_path / "drive"
    run, flushed = (top / "MyDrive/nbkit/toy" for top in (mount, tmp_path / "flushed"))
    data = as_from_a_phone(Path(os.environ.get("NBKIT_TEST_PHOTOS", photos)), tmp_path / "phone")
    archive = shutil.make_archive(data, "zip", data)
    settings = {"model": "someone/sdxl", "prompt": "a photo of sks toy", "resolution": 32}
    settings |= {"steps": 8, "checkpoint_every": 2, "sample_every": 4, "sample_steps": 2}
    settings |= {"sample_prompts": settings["prompt"]}

    def published(name="train_lora"):
        return nbformat.reads(github.published(f"{name}.ipynb"), 4)

    def new_runtime(machine):
        """Only Drive outlives the one before. Colab's kernel has imported Pillow before the first cell."""
        home = Path(tempfile.mkdtemp(dir=tmp_path))
        caches = {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "XDG_CACHE_HOME": home, "TMPDIR": home}
        return machine.kernel(f"import PIL.Image; {colab(mount)}", has_index=True, **caches)

    def on_a_t4(then=""):
        return after_set_up(published(), f"from tests.support import colab; colab.pretend_t4(); {then}")

    first, second = (Machine(tmp_path / name, without=NOT_PREINSTALLED) for name in ("first", "second"))
    with new_runtime(first) as running:
        running.run_all(up_to(published(), "settings"))
        assert first.installed().keys() == {"nbkit", *NOT_PREINSTALLED}
        running.run(f"""
from tests.support.widgets import fill_in, upload
upload(form, [("photos.zip", Path({archive!r}).read_bytes())])
fill_in(form, output="toy", **{ {name: str(value) for name, value in settings.items()}!r})
""")
        running.run_all(up_to(published(), "data"))
        running.run("""
import ipywidgets
from nbkit.notebook.preview import Preview
from tests.support.widgets import widgets_in
shown = list(widgets_in(Preview._newest))
[each for each in shown if isinstance(each, ipywidgets.Textarea)][1].value = "sks toy on a shelf"
[each for each in shown if getattr(each, "description", "") == "Drop"][2].click()
""")
        with pytest.raises(DeadKernelError):
            running.run_all(on_a_t4(f"colab.die_in_a_step_once_there_is({str(run)!r}, 'checkpoints/step-000004-*')"))
    assert not (run / "exports").exists()

    with new_runtime(second) as running:
        shown = running.run_all(on_a_t4())
        assert running.run("print(nbkit.__file__)").startswith(f"{tmp_path}/second/environment/")
        assert running.run("import torch; print(torch.cuda.max_memory_allocated() > 0)") == "True"
        assert 2 <= int(re.search(r"carries on from step (\d+) of 8", shown["train"])[1]) < 8
        assert "step 8 of 8, finished" in shown["train"] and "You can close this tab" in shown["flush"]
        assert "Before training" in shown["gallery"] and "Step 8" in shown["gallery"]
        assert len(list(flushed.glob("exports/toy-step-*.safetensors"))) == 2
        # Drive is still there for the buttons.
        last = Path(running.run("print(trainer.export())"))

    (data / "001.txt").write_text("sks toy on a shelf")
    (data / "002.heic").unlink()
    with simulated_t4():
        config = nbkit.Config(**settings, data=data, goal="subject", output=tmp_path / "uninterrupted")
        uninterrupted = load_file(finished(config).export())
    assert last.parent == run / "exports" and same_bits(load_file(last), uninterrupted)

    shutil.rmtree(run / "exports")
    shutil.rmtree(flushed)
    with new_runtime(second) as running:  # without a GPU
        # Run all stops before the last cell, so the cell that fails must flush.
        assert error_of(running, edit(published("review"), "STEP = None", "STEP = 999")).startswith("export:")
        assert saved_steps(flushed)[-1] == 8
        assert "Step 8" in running.run_all(edit(published("review"), "STEP = None", "STEP = 8"))["gallery"]
    assert same_bits(load_file(flushed / "exports" / last.name), uninterrupted)


@pytest.mark.slow
@pytest.mark.each_version
def test_a_run_is_killed_on_colab_and_finishes_on_kaggles_two_gpus_with_nothing_typed(tmp_path, hub, model, photos):
    """The Hub keeps it. Kaggle's two processes train on the CPU. test_on_the_hub.py compares the bits of one."""
    hub.folders["someone/sd"] = model("sd1")
    settings = {"model": "someone/sd", "prompt": "a photo of sks toy", "resolution": 32, "steps": 8, "batch_size": 2}
    settings |= {"checkpoint_every": 2, "sample_every": 4, "sample_steps": 2, "sample_prompts": settings["prompt"]}
    settings |= {"likeness": False, "allow_cpu": True}

    def notebook(code=""):
        return after_set_up(edit(read("train_lora"), 'HUB = ""', 'HUB = "someone/nbkit"'), code)

    def runtime(name, pretend):
        home = tmp_path / name
        caches = {"HF_HOME": home, "HF_HUB_CACHE": home / "hub", "XDG_CACHE_HOME": home}
        # IPython 7 puts its extensions on the path, and they have a package called `tests`.
        path = f"[each for each in sys.path if not each.endswith('extensions')] + [{str(PROJECT)!r}]"
        return kernel(PROJECT / "notebooks", f"import sys; sys.path[:] = {path}; {pretend}", **caches)

    with runtime("colab", f"{colab(tmp_path / 'drive')}; colab.secrets['HF_TOKEN'] = {TOKEN!r}") as running:
        running.run_all(up_to(notebook(), "settings"))
        running.run(f"""
from tests.support.widgets import fill_in, upload
form = nbkit.Form(likeness=False, allow_cpu=True)
upload(form, [(path.name, path.read_bytes()) for path in sorted(Path({str(photos)!r}).iterdir())])
fill_in(form, output="toy", **{ {name: str(value) for name, value in settings.items() if type(value) is not bool}!r})
""")
        assert "Drive" not in running.run("from tests.support import colab; print(colab.asked)")
        dying = "from tests.support import colab; colab.pretend_t4(); "
        dying += "colab.die_once_uploaded(runs, 'toy/checkpoints/step-000004-*')"
        with pytest.raises(DeadKernelError):
            running.run_all(notebook(dying))
    bucket = hub.buckets["someone/nbkit"]
    assert not bucket.names("exports|step-000008")
    before = {name: bucket[name] for name in bucket.names("samples/step-000000")}

    shutil.rmtree(tmp_path / "colab")
    with runtime("kaggle", f"{KAGGLE}; colab.give_kaggle_a_secret({str(tmp_path)!r}, {TOKEN!r})") as running:
        shown = running.run_all(notebook("nbkit.runtime.gpu_count = lambda: 2"))
        assert re.search("2 processes share.*carries on from step 4 of 8", shown["train"])
        assert "step 8 of 8, finished" in shown["train"] and "Hugging Face has everything" in shown["flush"]
        assert running.run("print(trainer.gallery.steps, trainer._model.is_loaded)") == "[0, 4, 8] False"
        assert running.run("import psutil; print(psutil.Process().children())") == "[]"
        losses = json.loads(running.run("print([record.loss for record in trainer._history])"))
        weights = load_file(running.run("print(trainer.export())"))
        assert TOKEN not in str(shown)
    assert before and all(bucket[name] == content for name, content in before.items())
    assert len(bucket.names("exports/toy-step-")) >= 2

    unmoved = finished(nbkit.Config(**settings, data=photos, goal="subject", output=tmp_path / "unmoved"))
    assert losses == pytest.approx([record.loss for record in unmoved._history], rel=0.01)
    assert distance(weights, load_file(unmoved.export())) < 0.01
