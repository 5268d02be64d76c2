"""Booru tags, from a tiny ONNX model that is laid out as the WD14 taggers are."""

import sys

import numpy as np
import pytest
from PIL import Image

import nbkit
from tests.support.pictures import encoded, write

SIDE = 8
# Each tag's probability is the brightness of one input, by row, column and channel, with blue first.
TAGS = {
    "general": (9, (0, 0, 0)),
    "blue_theme": (0, (4, 4, 0)),
    "^_^": (0, (4, 4, 1)),
    "red_theme": (0, (4, 4, 2)),
    "white_border": (0, (1, 4, 0)),
    "someone_(series)": (4, (4, 4, 2)),
    "another_(series)": (4, (4, 4, 1)),
}


@pytest.fixture
def tagger(tmp_path):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    weights = np.zeros((SIDE, SIDE, 3, len(TAGS)), np.float32)
    for number, (_, place) in enumerate(TAGS.values()):
        weights[place][number] = 1 / 255
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 17]>
        tagger (float[N, {SIDE}, {SIDE}, 3] input) => (float[N, {len(TAGS)}] output) {{
            flat = Flatten(input)
            output = MatMul(flat, weights)
        }}"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights.reshape(-1, len(TAGS)), "weights"))
    rows = "".join(f"1,{name},{category},1\n" for name, (category, _) in TAGS.items())
    files = {"model.onnx": model.SerializeToString(), "selected_tags.csv": f"tag_id,name,category,count\n{rows}"}
    return write(tmp_path / "model", files)


@pytest.fixture
def config(tmp_path):
    wide, square = Image.new("RGB", (64, 32), (240, 150, 20)), Image.new("RGB", (40, 40), (0, 200, 60))
    files = {"a.png": encoded(wide), "b.png": encoded(square), "c.png": encoded(square), "c.txt": "mine"}
    return nbkit.Config(model="unused", data=write(tmp_path / "set", files), output=tmp_path / "run", trigger="sks")


@pytest.mark.parametrize("name", [None, "wd14", "SmilingWolf/wd-swinv2-tagger-v3"])
def test_the_likely_tags_follow_the_trigger(tagger, config, hub, name):
    hub.folders["SmilingWolf/wd-swinv2-tagger-v3"] = write(tagger, {"model.safetensors": "not needed"})
    assert [example.caption for example in nbkit.write_captions(config, model=name or tagger).examples] == [
        "sks, white border, red theme, someone (series), ^_^",
        "sks, ^_^",
        "mine",
    ]
    assert "model.safetensors" not in hub.downloaded


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.onnx": "<html>"}, "Check that it is a WD14 tagger"),
        ({"selected_tags.csv": "tag_id,name,category\n1,solo,0"}, "knows 7 tags, and its selected_tags.csv names 1"),
    ],
)
def test_a_damaged_tagger_is_refused(tagger, config, files, message):
    with pytest.raises(nbkit.Error, match=message):
        nbkit.write_captions(config, model=write(tagger, files))


def test_without_onnxruntime_nothing_is_downloaded(config, hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(nbkit.Error, match="pip install onnxruntime"):
        nbkit.write_captions(config, model="wd14")
    assert not hub.requests
