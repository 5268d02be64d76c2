"""No local path reaches what gets passed on."""

from pathlib import Path

import pytest

import nbkit
from nbkit.config.privacy import without_paths, without_secrets


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("a toy --i /home/me/My Photos/a.png --d 1", "a toy --d 1"),
        ("a toy --w 64 --ctrl_img me.png", "a toy --w 64"),
        (r"a toy --image=C:\Users\me", "a toy"),
        ("a toy --n blurry, w/ a hat --cn me/a", "a toy --n blurry, w/ a hat"),
        ("like /content/drive/My Drive/me/a.png in snow", "like in snow"),
        (r"like D:\me\a, \\nas\me\a, ~/me, ../me, me/a.JPG", "like , , , ,"),
    ],
)
def test_a_path_is_removed(text, left):
    assert without_paths({"a": [text, 1]}) == {"a": [left, 1]}


@pytest.mark.parametrize("text", [r"\m/, :/, /\/\/\, saber \(fate\)", "f/1.8,  red/blue/green / 4k", "/imagine 1/2"])
def test_other_slashes_stay(text):
    assert without_paths(text) == text


def test_no_export_or_sample_holds_a_path(configure):
    prompts = ["a toy --i /home/private/a.png", "a toy --image /home/private/a.png", "a toy --n /home/private/no.txt"]
    config = configure(steps=1, sample_every=1, sample_prompts=prompts, sample_negative_prompt=r"C:\private\no.txt")
    (trainer := nbkit.Trainer(config)).run()
    files = [trainer.export(), trainer.export("kohya"), *Path(config.output, "samples").iterdir()]
    assert len(files) == 8 and [file.name for file in files if b"private" in file.read_bytes()] == []


@pytest.mark.parametrize(
    ("pasted", "kept"),
    [
        (
            "civitai.com/api/download/models/10?type=Model&token=abc",
            "https://civitai.com/api/download/models/10?type=Model",
        ),
        (
            '"https://me:pw@a.example/t.zip?file=a&v=2&X-Amz-Date=1&z=0123456789abcdef#top"',
            "https://a.example/t.zip?file=a&v=2",
        ),
        (
            "https://huggingface.co/a/b/resolve/main/c.gguf?download=true",
            "https://huggingface.co/a/b/resolve/main/c.gguf",
        ),
        ("photos?token=1", "photos?token=1"),
    ],
)
def test_a_link_loses_what_may_be_a_token_and_nothing_else(pasted, kept):
    assert without_secrets(pasted) == kept


@pytest.mark.parametrize(
    "link", ["https://civitai.com/models/1?modelVersionId=10#sha256=ab", f"https://drive.google.com/open?id={'x' * 33}"]
)
def test_a_link_can_be_typed_a_key_at_a_time(link):
    assert all(without_secrets(link[:end]) == link[:end] for end in range(len(link) + 1))
