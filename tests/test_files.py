"""Images, sounds and texts as samples, for an ONNX model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import graphs
import trtflow
from conftest import RIGHT, refused, run
from trtflow.config.settings import Preprocess
from trtflow.records.manifest import read_manifest
from trtflow.samples.files.choosing import evenly
from trtflow.samples.files.rows import choose_rows
from trtflow.samples.files.values import as_column
from trtflow.system.errors import TrtflowError

CPU = ["backend=onnxruntime", "+dims.batch=[1,2,4]"]
NORMALIZED = ["preprocess.mean=[0.5,0.4,0.3]", "preprocess.std=0.25"]
SPY = """
from trtflow.artifacts import Context, Model, Network, Profiles, Settings
from trtflow.samples.cases import cases_for
seen = {}
def spy(model: Model, network: Network, profiles: Profiles, settings: Settings, context: Context) -> None:
    seen.clear()
    for record in cases_for(model, network.inputs, profiles, settings.sampling, context).records():
        for row, name in enumerate(record.names):
            seen[name] = {key: values[row] for key, values in (record.inputs | record.columns).items()}
"""


def samples_of(*words):
    """The run, and each of its samples by name."""
    Path("spying.py").write_text(SPY)
    result = run(*words, "+stages.spy._target_=spying.spy", "spy.after=profile")
    import spying

    return result, dict(spying.seen)


def classifier(shape="batch,3,8,8"):
    text = f"(float[{shape}] x) => (float[batch,2] y) {{ flat = Flatten(x)\n y = MatMul(flat, w) }}"
    return graphs.write(text, w=graphs.noise(192, 2))


def photo(path, seed=0, size=(8, 8)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))
    image.save(path)
    return image


def test_images_as_people_keep_them():
    image = photo("photos/plain.png")
    image.save("photos/upper.PNG")
    image.convert("RGBA").save("photos/alpha.png")
    image.convert("CMYK").save("photos/cmyk.tif")
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90).save("photos/turned.png", exif=exif)
    grey = image.convert("L")
    grey.save("photos/grey.png")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save("photos/deep.png")
    for stray in (".DS_Store", "._plain.png", "Thumbs.db", "notes.txt"):
        Path("photos", stray).write_text("not an image")
    result, seen = samples_of(classifier(), *CPU, "data=photos/", *NORMALIZED)
    right = (np.asarray(image) / 255 - [0.5, 0.4, 0.3]) / 0.25
    for name in ("plain.png", "upper.PNG", "alpha.png", "cmyk.tif", "turned.png"):
        np.testing.assert_allclose(seen[name]["x"], right.transpose(2, 0, 1), atol=1e-5)
    np.testing.assert_array_equal(seen["deep.png"]["x"], seen["grey.png"]["x"])
    assert len(seen) == 7 and result.status == "verified"
    assert result.notes == ("data: not read, as they are no images of a known kind: notes.txt.",)
    assert read_manifest(result.engine.path).preprocessing.std == (0.25, 0.25, 0.25)


@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.uint16, 1), (np.int32, 257), (np.float32, 1), (np.float32, 1 / 255)]
)
def test_a_deep_image_is_scaled_by_the_range_of_its_set(dtype, scale):
    grey = np.asarray(photo("bright.png").convert("L"))
    Path("photos").mkdir()
    for name, pixels in (("bright", grey), ("dark", grey // 200)):
        Image.fromarray(pixels).save(f"photos/{name}.png")
        Image.fromarray((pixels * float(scale)).astype(dtype)).save(f"photos/{name}.tif")
    _, seen = samples_of(classifier(), *CPU, "data=photos", *NORMALIZED)
    for name in ("bright", "dark"):
        np.testing.assert_array_equal(seen[f"{name}.tif"]["x"], seen[f"{name}.png"]["x"])


@pytest.mark.parametrize("values", [np.uint16([0, 4095]), np.float32([-1, 1]), np.float32([0, 3])])
def test_images_whose_white_is_unknown_are_refused(values):
    Path("photos").mkdir()
    Image.fromarray(np.resize(values, (8, 8))).save("photos/scan.tif")
    assert "which value is white" in refused(classifier(), *CPU, "data=photos", *NORMALIZED)


def test_ink_on_a_transparent_image_is_seen():
    ink = np.asarray(photo("photos/other.png").convert("L"))
    Image.fromarray(255 - ink).save("photos/paper.png")
    Image.fromarray(np.dstack([ink * 0] * 3 + [ink])).save("photos/ink.png")
    _, seen = samples_of(classifier(), *CPU, "data=photos", *NORMALIZED)
    np.testing.assert_array_equal(seen["ink.png"]["x"], seen["paper.png"]["x"])


def test_what_runs_leave_in_the_folder_of_samples_is_no_sample():
    photo("a.png")
    words = [classifier(), *CPU, "data=.", *NORMALIZED]
    assert run(*words).data == run(*words).data
    np.save("example.npy", graphs.noise(1, 3, 8, 8))
    assert "a.png" in str(run(*words).notes)


def test_labels_are_the_folders_that_differ_and_are_no_splits():
    for name in ("a/cat/images/1.png", "a/dog/images/2.png", "b/train/1.png", "b/val/2.png"):
        photo(name)
    _, seen = samples_of(classifier(), *CPU, "data=a", *NORMALIZED)
    assert [each["labels"] for each in seen.values()] == [0, 1]
    assert "train, val" in refused(
        classifier(), *CPU, "data=b", *NORMALIZED, "validate.score=accuracy"
    )


def test_an_image_beside_the_class_folders_is_named():
    for name in ("cat/1.png", "dog/2.png", "stray.png"):
        photo(f"photos/{name}")
    said = refused(classifier(), *CPU, "data=photos", *NORMALIZED, "validate.score=accuracy")
    assert "stray.png has no label" in said


def test_a_damaged_image_is_named():
    photo("photos/good.png")
    photo("photos/cut.jpg", size=(64, 64))
    Path("photos/cut.jpg").write_bytes(Path("photos/cut.jpg").read_bytes()[:900])
    assert "cut.jpg is damaged" in refused(classifier(), *CPU, "data=photos", *NORMALIZED)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "preprocess.mean=[0.485,0.456,0.406]"),
        (["preprocess.mean=[124,116,104]", "preprocess.std=1"], "preprocess.mean=[0.486275,"),
        (["preprocess.mean=[0.5,0.5]", "preprocess.std=1"], "2 values for 3 channels"),
        ([*NORMALIZED, "preprocess.size=16"], "preprocess.size=[8,8]"),
        (["data=texts.txt"], "preprocess.from=hf://"),
        (["data=text.txt"], "no file or folder"),
    ],
)
def test_preprocessing_is_never_guessed(words, said):
    photo("photos/a.png")
    Path("texts.txt").write_text("a text")
    assert said in refused(classifier(), *CPU, "data=photos", *words)


def test_a_large_set_is_sampled_evenly_and_labelled_by_its_folders():
    for number in range(12):
        photo(f"photos/{'cat' if number < 6 else 'dog'}/{number}.png", number, (9, 20))
    words = [
        classifier("batch,8,8,3"),
        *CPU,
        "data=photos",
        *NORMALIZED,
        "preprocess.max_samples=4",
    ]
    result, seen = samples_of(*words, "seed=3")
    assert [(name[:3], each["labels"]) for name, each in seen.items()] == [
        *[("cat", 0)] * 2,
        *[("dog", 1)] * 2,
    ]
    assert "preprocess.max_samples=12" in result.notes[0] and "cat is 0" in result.notes[1]
    again = run("pipeline=verify", f"engine={result.folder}", "~stages.benchmark")
    assert again.status == "verified" and again.data == result.data
    _, seen = samples_of(*words, "preprocess.classes=[dog,cat]")
    assert {name[:3]: each["labels"] for name, each in seen.items()} == {"cat": 1, "dog": 0}
    assert evenly(1000, 10, 0) != evenly(1000, 10, 1)
    assert [index // 100 for index in evenly(1000, 10, 1)] == list(range(10))


def test_other_normalization_is_not_taken_from_the_cache():
    photo("photos/a.png")
    words = [classifier(), *CPU, "data=photos", "preprocess.std=1"]
    first, second = (samples_of(*words, f"preprocess.mean={mean}") for mean in (0, 1))
    np.testing.assert_allclose(first[1]["a.png"]["x"] - 1, second[1]["a.png"]["x"], atol=1e-6)
    assert {s.name: s.status for s in second[0].stages}["validate"] == "done"


@pytest.mark.parametrize("shape", ["batch,3,8,8", "batch,8,8,3"])
def test_an_engine_that_takes_uint8_images(shape):
    pixels = np.stack([np.asarray(photo(f"photos/{number}.png", number)) for number in range(3)])
    words = [classifier(shape), "data=photos", *NORMALIZED, "preprocess.in_engine=true"]
    assert run(*words, "+dims.batch=3", "precision=fp16").status == RIGHT
    result = run(*words, *CPU)
    x = (pixels / 255 - [0.5, 0.4, 0.3]) / 0.25
    x = x.transpose(0, 3, 1, 2) if shape.endswith("8") else x
    with trtflow.load(result.folder) as engine:
        right = x.reshape(3, -1) @ graphs.noise(192, 2)
        np.testing.assert_allclose(engine(pixels)["y"], right, rtol=1e-4, atol=1e-4)
        assert engine.manifest.preprocessing.in_engine
    again = run("pipeline=reproduce", f"run={result.folder}")
    assert again.metrics["identical"] and again.status == "verified"
    shutil.rmtree(result.folder / "source")  # then the step is added to the original again
    assert (
        run("pipeline=verify", f"engine={result.folder}", "~stages.benchmark").status == "verified"
    )


def texts(name, content, **asked):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    chosen = choose_rows(Path(name), Preprocess(**asked), 0)
    return [(*item.content, *item.columns.values()) for item in chosen.items]


PAIRS = [("Où; ça?", "Here, now", "1"), ("b b", "c", "0")]


@pytest.mark.parametrize(
    ("name", "content", "right"),
    [
        ("a.txt", "\ufeffone\r\n\r\n  \r\ntwo \u2028 three", [("one",), ("two \u2028 three",)]),
        ("a.TXT", "a\tb\nc\td\n", [("a", "b"), ("c", "d")]),
        ("a.txt", "a\tb\nc\n", [("a\tb",), ("c",)]),
        ("a.csv", 'query,passage,label\nOù; ça?,"Here, now",1\nb b,c,0\n', PAIRS),
        ("a.csv", '\ufeffQuery; Passage;Label\r\n"Où; ça?";Here, now;1\r\n;;\r\nb b;c;0', PAIRS),
        ("a.csv", 'sep=;\ntext;text_pair;labels\n"Où; ça?";Here, now;1\nb b;c;0\n', PAIRS),
        ("a.tsv", 'sentence\tlabel\n"Yes," he said\t1\n', [('"Yes," he said', "1")]),
        ("a.tsv", 'label\ttext\n1\t"a ""b""\nc"\n0\td\n', [('a "b"\nc', "1"), ("d", "0")]),
        ("a.tsv", 'text\tlabel\n"a\t1\nb"\t0\n', [('"a', "1"), ('b"', "0")]),
        ("a.tsv", 'text\n"a\nb"\nc "" d\n', [('"a',), ('b"',), ('c "" d',)]),
        ("a.tsv", 'text\ttext_pair\n"a\tb"\n', [('"a', 'b"')]),
        ("a.tsv", 'text\n"a\nb\n15"\n', [('"a',), ("b",), ('15"',)]),
        ("a.tsv", 'label\ttext\n1\t "Jaws" is\n', [('"Jaws" is', "1")]),
        ("a.jsonl", '{"text": "a", "label": null}', [("a", "")]),
        ("a.csv", "id,review\nA7,a good film\n", [("a good film", "A7")]),
        ("a.csv", 'text\n"two\r\nlines"\nsemi;colon\n', [("two\nlines",), ("semi;colon",)]),
        (
            "a.jsonl",
            json.dumps({"text": "a", "labels": 1}) + '\n\n{"text":"b"}',
            [("a", 1), ("b",)],
        ),
    ],
)
def test_texts_as_people_save_them(name, content, right):
    assert texts(name, content) == right


def test_a_second_text_of_one_word_is_read():
    Path("a.csv").write_text("text,text_pair\nit is so,food\n")
    assert choose_rows(Path("a.csv"), Preprocess(), 0).items[0].content == ("it is so", "food")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.csv",
            "caption,file_name,label\nthe one,in\\b.PNG,1\n\nthe other,a.png,0\nand so,a.png,1",
        ),
        (
            "a.jsonl",
            '{"path": "in/b.PNG", "caption": "the one", "label": 1}\n\n\n'
            '{"path": "a.png", "caption": "the other", "label": 0}\n'
            '{"path": "a.png", "caption": "and so", "label": 1}',
        ),
    ],
)
def test_a_table_names_images_and_gives_them_its_other_columns(name, content):
    images = [photo("set/a.png"), photo("set/in/b.PNG", 1)]
    Path("set", name).write_text(content)
    _, samples = samples_of(classifier(), *CPU, *NORMALIZED, f"data=set/{name}")
    assert "a.png (line 4)" in samples
    found = {each["caption"]: each for each in samples.values()}
    for caption, image, label in [("the one", 1, 1), ("the other", 0, 0), ("and so", 0, 1)]:
        right = (np.asarray(images[image]) / 255 - [0.5, 0.4, 0.3]) / 0.25
        assert np.allclose(found[caption]["x"], right.transpose(2, 0, 1), atol=1e-5)
        assert found[caption]["labels"] == label


def test_names_of_files_are_the_samples_unless_a_column_is_named():
    assert texts("a.csv", "url,review\nhttps://x/a.png,so good\n") == [
        ("so good", "https://x/a.png")
    ]
    captions = "image,caption\na.png,a cat\nb.png,a dog\n"
    photo("a.png")
    assert texts("a.csv", captions, columns=("caption",))[0] == ("a cat", "a.png")
    with pytest.raises(
        TrtflowError, match=r'(?s)line 3 of a.csv names b.png.*columns=\["caption"\]'
    ):
        texts("a.csv", captions)
    with pytest.raises(TrtflowError, match=r"line 1 of a.txt names c.wav, but there is no"):
        texts("a.txt", "c.wav\n")
    with pytest.raises(TrtflowError, match=r"image, mask of a.csv each name files"):
        texts("a.csv", "image,mask\na.png,a.png\n")
    with pytest.raises(TrtflowError, match="must name its columns"):
        texts("a.csv", "a.png,1\na.png,0\n")


def test_rows_without_a_sample_are_counted():
    photo("a.png")
    Path("a.csv").write_text("file,label\na.png,0\n,1\n\n ,0\n")
    result = run(classifier(), *CPU, *NORMALIZED, "data=a.csv")
    assert "data: 2 rows have nothing in file, and are skipped." in result.notes


def columns_of(name, content):
    photo("a.png")
    Path(name).write_text(content)
    samples = samples_of(classifier(), *CPU, *NORMALIZED, f"data={name}")[1].values()
    return {
        key: [np.asarray(each[key]).tolist() for each in samples] for key in next(iter(samples))
    }


def test_columns_keep_what_they_hold():
    rows = [
        {"file": "a.png", "id": "7", "size": 2.5, "boxes": [[1, 2]], "labels": [0, 1]},
        {"file": "a.png", "id": "8", "size": None, "boxes": [], "labels": [1, 0]},
    ]
    found = columns_of("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert [found[key] for key in ("id", "boxes", "labels")] == [
        [row[key] for row in rows] for key in ("id", "boxes", "labels")
    ]
    np.testing.assert_equal(found["size"], [2.5, np.nan])
    found = columns_of("a.csv", "file;query;code;size;label\na.png;1.1;007;;0,5\na.png;1.10;8;2;1")
    assert (found["query"], found["code"]) == (["1.1", "1.10"], ["007", "8"])
    np.testing.assert_equal([found["size"], found["labels"]], [[np.nan, 2], [0.5, 1]])
    found = columns_of(
        "a.csv", "file;weight;flag;label\na.png;1;True;1,1\na.png;1.0;true;1,10\na.png;1;TRUE;3"
    )
    assert (found["weight"], found["flag"], found["labels"]) == (
        [1] * 3,
        [1] * 3,
        ["1,1", "1,10", "3"],
    )


def test_a_column_with_both_decimal_marks_stays_text():
    assert columns_of("a.csv", "file;n\na.png;1.250\na.png;2,5")["n"] == ["1.250", "2,5"]


@pytest.mark.parametrize("header", ["text,w,w", "text,label,Labels"])
def test_two_columns_of_one_name_are_refused(header):
    with pytest.raises(TrtflowError, match="two columns"):
        texts("a.csv", f"{header}\nso it is,1,0")


@pytest.mark.slow
def test_engines_with_their_classes_in_another_order_are_not_scored_together():
    for seed in range(4):
        photo(f"photos/{'ab'[seed % 2]}/{seed}.png", seed)
    words = [classifier(), *CPU, *NORMALIZED, "data=photos"]
    old, new = (run(*words, f"preprocess.classes={each}") for each in ("[a,b]", "[b,a]"))
    words = ["pipeline=compare", f"engine={new.folder}", f"baseline={old.folder}"]
    assert "classes in another order" in refused(*words, "compare.score=accuracy")
    assert "classes in another order" in run(*words).warnings[0]


def test_true_and_false_are_labels():
    assert as_column(["True", "false", "TRUE"]).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.txt", "é".encode("utf-16"), "not UTF-8"),
        ("a.txt", "a".encode("utf-16-le"), "UTF-8"),
        ("a.txt", "\n\n", "holds no text"),
        ("a.csv", "The train leaves at nine.,1\nIt is late.,0\n", "must name its columns"),
        ("a.csv", "good film,1\nbad film,0\n", "must name its columns"),
        ("a.csv", "tweet,label,query\na b,1,NO_QUERY\n", r'columns=\["tweet"]'),
        ("a.csv", "query,body,label\na b,c d,1\n", r'columns=\["query", "body"]'),
        ("a.csv", "question,answer\nis it so,1\n", "preprocess.columns"),
        ("a.csv", "title,body\na b,c d\n", "preprocess.columns"),
        ("a.csv", "text,label\nyes, and no,1\n", "line 2 has 3 cells"),
        ("a.csv", 'text,label\n"open,1\nnext,0\n', "quotes"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}', "line 2"),
    ],
)
def test_unclear_texts_are_refused_with_the_cause(name, content, said):
    with pytest.raises(TrtflowError, match=said):
        texts(name, content)


def test_columns_can_be_named():
    assert texts("a.csv", "title,body\na b,c d\n", columns=("body", "title")) == [("c d", "a b")]


def test_a_folder_with_a_metadata_table_is_read_through_it():
    photo("photos/a.png")
    photo("photos/b.png", 1)
    Path("photos/metadata.csv").write_text("file_name,label\na.png,1\nb.png,0\n")
    _, seen = samples_of(classifier(), *CPU, "data=photos", *NORMALIZED)
    assert {name[0]: each["labels"] for name, each in seen.items()} == {"a": 1, "b": 0}


def test_subfolders_give_the_labels_whatever_table_lies_beside_them():
    photo("photos/0/a.png")
    photo("photos/1/b.png", 1)
    Path("photos/metadata.csv").write_text("file_name,photographer\na.png,x\nb.png,y\n")
    _, seen = samples_of(classifier(), *CPU, "data=photos", *NORMALIZED)
    assert [each["labels"] for each in seen.values()] == [0, 1]
