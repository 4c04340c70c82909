"""Job and data files as people save them, and with the mistakes that people make."""

import csv
import gzip
import io
import json
import shutil
import struct

import numpy as np
import pytest
from jobs import ROOT, run

JOB = """version = 1
[data]
train = "data.csv"
target = "kind"
[model]
layers = [
  { type = "linear", units = 4 },
  "relu",
  { type = "linear", units = 2 },
]
[optimizer]
lr = 0.01
"""
VALUES = np.random.default_rng(0).integers(40, size=(20, 3)) / 4
LABELS = (VALUES[:, 0] > 5).astype(int)
BODY = "".join(f"{a},{b},{c},{('ash', 'oak')[label]}\n" for (a, b, c), label in zip(VALUES, LABELS, strict=True))
TABLE = "width,height,depth,kind\n" + BODY


def attempt(folder, job=JOB, data=TABLE, status=0, options=(), **files):
    for name, content in {"job.toml": job, "data.csv": data, **files}.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    done = run("covey", "train", "job.toml", *options, cwd=folder, status=status)
    if status != 0:
        return done.stderr
    line = json.loads((folder / "runs" / "job" / "metrics.jsonl").read_text())
    return line["train_loss"], line.get("test_loss")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return attempt(tmp_path_factory.mktemp("clean"))


def each_line(change):
    return "".join(change(number, line) + "\n" for number, line in enumerate(TABLE.splitlines()))


TABLES = {
    "excel": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "old mac": TABLE.replace("\n", "\r"),
    "german": "sep=;\n" + TABLE.replace(",", ";").replace(".", ","),
    "tabs": TABLE.replace(",", "\t"),
    "blanks": TABLE.replace(",", "   "),
    "letter case and padding": " Width , HEIGHT,Depth , Kind\n" + BODY.replace(",", ", ").rstrip(),
    "labels in other letter case": TABLE.replace("oak", "OAK", 2).replace("ash", "Ash", 1),
    "empty rows": "\n" + TABLE.replace("\n", "\n,,,\n\n"),
    "titles": 'Trees,,,\n"Measured, by hand",2026\n\n' + TABLE,
    "quotes": each_line(lambda _, line: '"' + line.replace(",", '","') + '",'),
    "pandas": each_line(lambda number, line: f"{number - 1 if number else ''},{line}"),
    "numbers for names": "0,1,2,kind\n" + BODY,
    "gzip": gzip.compress(TABLE.encode()),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_as_people_save_it(tmp_path, clean, name):
    assert attempt(tmp_path, data=TABLES[name]) == clean


def test_a_table_without_a_header(tmp_path, clean):
    assert attempt(tmp_path, JOB.replace('target = "kind"', ""), BODY) == clean


def test_a_job_file_as_people_save_it(tmp_path, clean):
    job = "\ufeff" + JOB.replace("[data]", "[Data]").replace("lr", "LR").replace("relu", "ReLU").replace("\n", "\r\n")
    assert attempt(tmp_path, job) == clean


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def idx(array, code, dtype):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.astype(dtype).tobytes()


ARRAYS_JOB = JOB.replace('target = "kind"', 'train_labels = "labels"')
ARRAYS = {
    "npy": (npy(VALUES), npy(LABELS)),
    "npy in other types": (npy(VALUES.astype("<f2")), npy(LABELS.astype(bool)[:, None])),
    "npy by columns": (npy(np.asfortranarray(VALUES.astype(">f4"))), npy(LABELS + 10.0)),
    "idx": (gzip.compress(idx(VALUES, 0x0D, ">f4")), idx(LABELS, 0x08, "u1")),
    "labels in a table": (npy(VALUES), "class\n" + "\n".join(map(str, LABELS))),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_give_what_the_table_gives(tmp_path, clean, name):
    inputs, labels = ARRAYS[name]
    assert attempt(tmp_path, ARRAYS_JOB, inputs, labels=labels) == clean


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "lr = 0.01",
            "learning_rate = 0.01",
            "job.toml:12: optimizer.learning_rate: unknown key; choose from type, lr",
        ),
        ("lr = 0.01", 'lr = "fast"', "job.toml:12: optimizer.lr: is 'fast'; it must be a number"),
        ("lr = 0.01", "lr = 0,01", "job.toml:12: "),
        ("lr = 0.01", "momentum = 0.9", "job.toml:12: optimizer.momentum: unknown key"),
        ("lr = 0.01", "beta1 = 1", "job.toml:11: optimizer: beta1 and beta2"),
        ("[model]", "[modle]", "job.toml:5: modle: unknown key; did you mean model?"),
        ("version = 1", "version = 2", "job.toml:1: version: this Covey reads job files up to version 1"),
        ("data.csv", "gone.csv", 'job.toml:3: data.train: there is no file "gone.csv"'),
        ('"kind"', '"colour"', "data.csv has no column 'colour' (data.target); it has width, height"),
        ('"relu"', '"rleu"', "job.toml:8: model.layers.1: unknown layer 'rleu'"),
        (
            '"relu"',
            '"max_pool"',
            "job.toml:8: model.layers.1 (max_pool): its input has shape [4], but it needs an image",
        ),
        ('"relu"', '{ type = "residual", layers = [{ type = "linear", units = 3 }] }', "its layers give [3] and"),
        (", units = 4", "", "job.toml:7: model.layers.0.units: missing"),
        ("units = 4", "units = 2.5", "job.toml:7: model.layers.0.units: is 2.5; it must be a whole number"),
        ("units = 2", "units = 5", "model.layers.2 (linear): it has 5 outputs, but classification needs one for each"),
        ('"relu"', '{ type = "linear", units = 1000000 }, ' * 2 + '"relu"', "more than 2^32 numbers"),
        ('"relu"', '{ type = "residual", layers = [' * 17 + '"relu"' + "] }" * 17, "may nest 16 deep"),
        ("lr = 0.01", "a." * 5000 + "a = 1", "dots in a line"),
        ("lr = 0.01", "[train]\nshares = [1, 2]", "job.toml:12: train.shares: "),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_in_a_job_file_is_placed(tmp_path, old, new, words):
    assert words in attempt(tmp_path, JOB.replace(old, new), status=1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--set", "train.epoch=3"], "the command line: train.epoch: unknown key"),
        (["--set", "epochs"], "it must be KEY=VALUE"),
        (["--strategy", "psychic"], "unknown strategy 'psychic'; choose from auto"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(tmp_path, options, words):
    assert words in attempt(tmp_path, status=1, options=options)


BAD_TABLES = {
    "data.csv:22: column 'height': 'n/a' is not a finite number": TABLE + "1,n/a,3,oak\n",
    "data.csv:22: column 'width': 'NaN' is not a finite number": TABLE + "NaN,2,3,oak\n",
    "data.csv:22: column 'depth': the value is missing": TABLE + "1,2\n",
    "data.csv:2: column 'kind': the value is missing": TABLE.replace("kind\n", "kind\n1,2,3\n"),
    "data.csv:22: this row has 5 cells": TABLE + "1,2,3,oak,4\n",
    "data.csv:22: a quotation mark is never closed": TABLE + '1,2,3,"oak\n',
    "'1,234' is ambiguous": TABLE.replace(",", ";") + "1,234;2;3;oak\n",
    "data.csv:3: column 'price': '12,500' is ambiguous; if it is 12500": 'price,kind\n987,ash\n"12,500",oak\n',
    "data.csv:2: column 'price': '-1,250' is ambiguous": "price\tkind\n-1,250\tash\n987\toak\n",
    "data.csv:3: column 'price': '12.500' is ambiguous": "price;kind\n987;ash\n12.500;oak\n",
    "data.csv:1: this row could be a header or a sample": "1,x,3,oak\n" + BODY,
    "save a table as CSV in UTF-8": TABLE.encode("utf-16"),
    "is not UTF-8": TABLE.replace("oak", "chêne").encode("latin-1"),
    "data.csv is empty": "\n",
    "a header and no samples": "width,kind\n",
    "unexpected end of file": gzip.compress(TABLE.encode())[:-20],
}


@pytest.mark.parametrize("words", BAD_TABLES)
def test_a_mistake_in_a_table_is_placed(tmp_path, words):
    assert words in attempt(tmp_path, data=BAD_TABLES[words], status=1)


@pytest.mark.parametrize(
    "table",
    ['a,kind\n"12,500",ash\n"0,25",oak\n', "a;kind\n12,500;ash\n0,250;oak\n", "a;kind\n12.500;ash\n0.250;oak\n"],
)
def test_three_decimals_are_no_thousands_where_the_table_shows_its_decimal_mark(tmp_path, table):
    attempt(tmp_path, JOB.replace("[model]", "standardize = true\nholdout = 0\n[model]"), table)
    assert saved_encoding(tmp_path)["inputs"]["mean"] == [(12.5 + 0.25) / 2]


def saved_encoding(folder):
    extra = json.loads((folder / "runs" / "job" / "latest" / "manifest.json").read_text())["extra"]
    return (json.loads(extra) if isinstance(extra, str) else extra)["encoding"]


def predictions_for(folder, labels, outputs):
    """Trains on rows that each give their label away. Returns the cells of the CSV, and the classes in the JSON."""
    table = io.StringIO()
    rows = [[*row, label] for row, label in zip(np.eye(len(labels), dtype=int), labels, strict=True)]
    csv.writer(table).writerows([[*(f"x{index}" for index in range(len(labels))), "kind"], *rows])
    job = f"""data = {{ train = "data.csv", holdout = 0 }}
        model.layers = [{{ type = "linear", units = {outputs}, bias = false }}]
        optimizer.lr = 5"""
    attempt(folder, job, table.getvalue())
    predict = ["covey", "predict", folder / "runs" / "job", folder / "data.csv"]
    cells = [row["class"] for row in csv.DictReader(run(*predict).stdout.splitlines())]
    return cells, [json.loads(line)["class"] for line in run(*predict, "--json").stdout.splitlines()]


def test_labels_stay_as_they_were_written_and_stay_text_in_a_spreadsheet(tmp_path):
    risky = ["007", "+44", "=1+2", "@A1", "-x", "12E3", "12345678901234567", "12345678901234568"]
    plain = ["7", "-1", "1.1", "1.10", "12,500", "a", "A", "x;=1", "-"]
    cells, classes = predictions_for(tmp_path, risky + plain, len(risky + plain))
    assert cells == [f"'{label}" for label in risky] + plain
    assert classes == [*risky, 7, -1, *plain[2:]]


@pytest.mark.parametrize(
    ("labels", "outputs", "classes"),
    [
        (["-1.0", "1.000000e+00"], 2, [-1, 1]),
        (["01", "03"], 4, ["01", "03"]),
        (["007", "7", "9"], 2, ["007", "007", 9]),
    ],
    ids=["floats", "padded output numbers", "two spellings"],
)
def test_spellings_of_a_number_are_one_class_where_the_outputs_say_so(tmp_path, labels, outputs, classes):
    assert predictions_for(tmp_path, labels, outputs)[1] == classes


def test_a_stored_run_that_holds_its_labels_as_numbers_predicts_and_resumes(tmp_path):
    shutil.copytree(ROOT / "tests" / "fixtures" / "run-v1-codes", tmp_path, dirs_exist_ok=True)
    answers = run("covey", "predict", "run", "data.csv", "--json", cwd=tmp_path).stdout.splitlines()
    assert [json.loads(answer)["class"] for answer in answers] == [7, 44]
    run("covey", "train", "job.toml", "--out", "run", "--set", "train.epochs=2", cwd=tmp_path)
    assert [json.loads(line)["epoch"] for line in (tmp_path / "run" / "metrics.jsonl").open()] == [1, 2]


BAD_ARRAYS = {
    "promises [20, 3] of float64, but 472 bytes follow": (npy(VALUES)[:-8], npy(LABELS)),
    "promises [4294967295, 4294967295]": (b"\0\0\x08\x02" + b"\xff" * 9, npy(LABELS)),
    "data.csv: sample 0 holds a NaN": (npy(VALUES * np.nan), npy(LABELS)),
    "has 20 samples, but labels has 19 labels": (npy(VALUES), npy(LABELS[1:])),
    "2 labels for each sample": (npy(VALUES), npy(np.eye(2)[LABELS])),
    "save an array of plain numbers": (npy(VALUES), npy(LABELS.astype(object))),
}


@pytest.mark.parametrize("words", BAD_ARRAYS)
def test_a_mistake_in_an_array_is_named(tmp_path, words):
    inputs, labels = BAD_ARRAYS[words]
    assert words in attempt(tmp_path, ARRAYS_JOB, inputs, status=1, labels=labels)
