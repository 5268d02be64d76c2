"""All that is true of a family is in its folder, and the rest of the package reads its facts."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import nbkit
from nbkit import families

ROOT = Path(nbkit.__file__).parent
# By folder, what its families and their models are called.
NAMES = {
    "sd": r"(?<![a-z])sd(?:xl|[12]|(?![a-z0-9]))|stable.?diffusion|pony|illustrious|noobai",
    "flux": r"flux(?![ ._?-]*[23]| Kommunity)",
    "klein": r"klein|flux[ ._-]?2",
    "flux3": r"flux[ ._-]?3",
    "qwen_image": r"qwen.?image.?2|qwen_image:",
    "z_image": r"(?<![a-z])z.?image",
    "anima": r"anima(?![glt])",
    "krea": r"krea",
}
# Other tools' words, which they use for other families too: kohya's trainer and a key of its metadata, ai-toolkit's
# kind of job, A1111's folder of models, and the default output folder of diffusers' scripts.
NOT_NAMES = re.compile(r'sd-scripts|sd_model_name|sd_trainer|"Stable-diffusion"|flux-dreambooth-lora')


def test_every_folder_has_its_names_here():
    assert {path.parent.name for path in (ROOT / "families").glob("*/__init__.py")} == NAMES.keys()


@pytest.mark.parametrize("folder", NAMES)
def test_outside_its_folder_a_family_is_named_only_where_it_is_registered(folder):
    found = [
        f"{path.relative_to(ROOT).as_posix()}: {line.strip()}"
        for path in sorted(ROOT.rglob("*.py"))
        if path.parent != ROOT / "families" / folder
        # FLUX 3 has the same surname, and the same VAE.
        if (folder, path.parent.name) != ("klein", "flux3")
        for line in path.read_text().splitlines()
        if re.search(NAMES[folder], NOT_NAMES.sub("", line), re.IGNORECASE)
    ]
    registering = [line for line in found if line.startswith('families/__init__.py: resolve_name("')]
    assert len(registering) == sum(facts.code.startswith(f"nbkit.families.{folder}.") for facts in families.FAMILIES)
    assert [line for line in found if line not in registering] == []


def test_the_facts_need_no_torch():
    program = "import sys, nbkit.families; assert nbkit.families.menu() and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_menu_starts_with_the_demo_and_each_entrys_name_tells_its_family():
    assert families.menu()[0].model == "demo" and families.guess_family("flux/mine.safetensors") is None
    for facts in families.FAMILIES:
        assert {families.guess_family(entry.model) for entry in facts.models} == {facts}


def test_titles_are_listed_for_a_message():
    assert families.titles(lambda facts: facts.takes_references) == "FLUX.2 klein, FLUX 3 klein and Qwen-Image 2.1"
    assert families.titles(lambda facts: not facts.is_flow) == "SDXL and SD 1.x or 2.x"
    assert families.titles(lambda facts: facts.timestep_shift, last="or") == "Z-Image, FLUX 3 klein, Anima or Krea 2"
