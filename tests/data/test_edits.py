"""Edit pairs as other trainers lay them out."""

import pytest

import nbkit
from tests.support.pictures import encoded, halves, read, write, zipped


def pictures(names):
    return {name: encoded(halves(mark)) for mark, name in enumerate(names.split())}


def pairs_in(dataset):
    return [(each.name, references_of(each) or None, each.caption) for each in dataset.examples]


def references_of(example):
    return " ".join(each.name for each in example.references)


@pytest.mark.parametrize(
    ("result", "start", "caption"),
    [
        ("{}_end.png", "{}_start.jpg", "{}.txt"),
        ("{}-After.png", "{}-Before.png", "{}-Before.txt"),
        ("output_{}.png", "input_{}.png", "output_{}.txt"),
        ("after/{}.png", "before/{}_0.png", "after/{}.txt"),
        ("target/{}.png", "source/{}.png", "prompts/{}.txt"),
        ("{}/after.png", "{}/before.png", "{}/prompt.txt"),
        ("{}.png", "references/{}.png", "{}.txt"),
    ],
)
def test_pairs_in_one_source_are_edits(tmp_path, result, start, caption):
    files = pictures(" ".join(name.format(root) for root in "ab" for name in (result, start)))
    data = zipped(tmp_path / "set.zip", files | {caption.format(root): f"edit {root}" for root in "ab"})
    for dataset in (read(data, resolution=64), read(data, resolution=64, references=data)):
        assert pairs_in(dataset) == [(result.format(root), start.format(root), f"edit {root}") for root in "ab"]
        assert "WARNING" not in str(dataset)


def test_half_a_pair_is_never_learned_as_a_photo(tmp_path):
    dataset = read(write(tmp_path, pictures("a_start.png a_end.png b_start.png b_end.png c_start.png d_end.png")))
    assert [each.name for each in dataset.examples] == ["a_end.png", "b_end.png"]
    assert "references without an image: c_start.png" in str(dataset)
    assert "Skipped d_end.png: there is no reference" in str(dataset)


def test_two_photos_that_are_named_as_a_pair_stay_photos_unless_they_share_a_caption(tmp_path):
    dataset = read(write(tmp_path, pictures("1.png 2.png 3.png race_start.png race_end.png")))
    assert len(dataset.examples) == 5 and "named like the pairs of an edit" in str(dataset)
    assert pairs_in(read(write(tmp_path, {"race.txt": "go"})))[3:] == [("race_end.png", "race_start.png", "go")]


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.csv", "image,prompt,edit_image\nsnowy.png,snow,in/street.png"),
        ("metadata.csv", "source;target;instruction\nin\\street;snowy;snow"),
        ("metadata.json", '[{"image": "snowy.png", "prompt": "snow", "kontext_images": ["in/street.png"]}]'),
        ("metadata.jsonl", '{"image_path": "snowy.png", "caption": "snow", "control_path_0": "in/street.png"}'),
    ],
)
def test_a_table_names_references(tmp_path, name, table):
    dataset = read(write(tmp_path, pictures("snowy.png in/street.png") | {name: table}))
    assert pairs_in(dataset) == [("snowy.png", "in/street.png", "snow")]


def test_a_tables_result_can_start_the_next_edit_and_a_missing_reference_is_named(tmp_path):
    table = "image,text,edit_image\n2.png,b,1.png\n3.png,c,2.png\n4.png,d,gone.png"
    dataset = read(write(tmp_path, pictures("1.png 2.png 3.png 4.png") | {"metadata.csv": table}))
    assert pairs_in(dataset) == [("2.png", "1.png", "b"), ("3.png", "2.png", "c")]
    assert "names references that are not there: gone.png" in str(dataset)


def test_a_column_that_names_no_image_there_makes_no_edit(tmp_path):
    table = "image,text,source,original\n1.png,a,2,IMG_7.jpg\n2.png,b,https://example.com/1.png,IMG_8.jpg"
    dataset = read(write(tmp_path, pictures("1.png 2.png") | {"metadata.csv": table}))
    assert pairs_in(dataset) == [("1.png", None, "a"), ("2.png", None, "b")]


@pytest.mark.parametrize("names", ["a_0.png a_2.png a_10.png", "c/a.png c2/a.png c10/a.png", "a_ref.png a_ref2.png"])
def test_several_references_are_in_the_order_of_their_names(tmp_path, names):
    data = write(tmp_path / "after", pictures("a.png"))
    dataset = read(data, references=write(tmp_path / "before", pictures(names)), resolution=64, prompt="join")
    assert pairs_in(dataset) == [("a.png", names, "join")] and "WARNING" not in str(dataset)


def test_several_folders_count_in_the_order_that_is_given(tmp_path):
    data = write(tmp_path / "after", pictures("a.png b.png"))
    folders = [write(tmp_path / "z", pictures("b.jpg a.jpg")), write(tmp_path / "y", pictures("a.png"))]
    dataset = read(data, references=folders)
    assert [*map(references_of, dataset.examples)] == ["a.jpg a.png", "b.jpg"]
    assert dataset.summary()[0] == "2 images, 2 with up to 2 references."
    assert read(data, references=folders[::-1]).digests()["a.png"] != dataset.digests()["a.png"]


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.csv", "image,text,source,ref,control_1\nx.png,a,3.png,1.png,2.png"),
        ("metadata.csv", "image,text,control_10,control_2,control_0\nx.png,a,2.png,1.png,3.png"),
        ("metadata.jsonl", '{"image": "x.png", "text": "a", "edit_image": ["3.png", "1.png", "2.png"]}'),
    ],
)
def test_a_table_gives_the_order_of_several_references(tmp_path, name, table):
    dataset = read(write(tmp_path, pictures("x.png 1.png 2.png 3.png") | {name: table}))
    assert pairs_in(dataset) == [("x.png", "3.png 1.png 2.png", "a")]


def test_numbered_references(tmp_path):
    data = write(tmp_path / "after", pictures("a.png b.png b_1.png c.png"))
    dataset = read(data, references=write(tmp_path / "before", pictures("a_0000.png b.png b_1.png c.png c_1.png")))
    assert [*map(references_of, dataset.examples)] == ["a_0000.png", "b.png", "b_1.png", "c.png"]
    assert "several references for c.png." in str(dataset)


def test_a_result_has_up_to_ten_references(tmp_path):
    ten = " ".join(f"a_start{number}.png" for number in range(1, 11))
    dataset = read(write(tmp_path, pictures(f"a_end.png {ten} b_end.png b_start.png {ten.replace('a_', 'b_')}")))
    assert pairs_in(dataset) == [("a_end.png", ten, None)]
    assert "Skipped b_end.png: it has 11 references" in str(dataset) and "the limit is 10" in str(dataset)


def test_numbered_pairs_do_not_share_their_references(tmp_path):
    dataset = read(write(tmp_path, pictures("a_start_1.png a_end_1.png a_start_2.png a_end_2.png")))
    assert [*map(references_of, dataset.examples)] == ["a_start_1.png", "a_start_2.png"]


def test_a_model_that_learns_no_edits_learns_the_results(configure, tmp_path, capsys):
    data = write(tmp_path / "set", pictures("a_start.png a_end.png"))
    assert nbkit.Trainer(configure(data=data)).validate()[0].reference is None
    assert "as photos, without their references. To learn the edit, choose FLUX.2 klein," in capsys.readouterr().out
