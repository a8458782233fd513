"""A table's rows, columns and images become the right entries. Advice is tested by following it."""

import json
import os
import re
import shlex
from dataclasses import replace

import pytest

from helpers import layouts
from vitkiln.data.labels.numbers import Numbers
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.labels.parser import FlagMeaning
from vitkiln.data.labels.tags import Tags
from vitkiln.data.sources.entries import Scan
from vitkiln.data.sources.tables.reader import table_listing
from vitkiln.data.sources.tables.table import table_at, with_keys
from vitkiln.utils.errors import DataError

KINDS = ["mould", "rust", "scab"]
IMAGES = [f"images/p{n}.jpg" for n in range(12)]
LABELS = {path: KINDS[n % 3] for n, path in enumerate(IMAGES)}
TAGS = {path: tuple(kind for bit, kind in enumerate(KINDS) if n >> bit & 1) for n, path in enumerate(IMAGES)}
ONE_CLASS = OneClass()


def write(root, header, row, paths=IMAGES, name="train.csv"):
    """`row` gets each image's number, file name and class. The images are empty files."""
    rows = [row(n, os.path.basename(path), KINDS[n % 3]) for n, path in enumerate(paths)]
    return layouts.write(root, dict.fromkeys(paths, b"") | {name: "\n".join([header, *rows])}) / name


def labels(file, target=ONE_CLASS, scan=None, fields=(), **keys):
    """By each image's path below the table's folder. `fields` are the `Table`'s, and `keys` under `DATA.TABLE`."""
    table = with_keys(replace(table_at(file, "train"), target=target, **dict(fields)), keys)
    entries = table_listing(table).entries(scan or Scan())
    return {os.path.relpath(f"{entry.container}/{entry.name}", file.parent): entry.label for entry in entries}


def options(text):
    return [{key: shlex.split(value)[0]} for key, value in re.findall(r"--opts DATA\.TABLE\.(\w+) (.*)", text)]


def offers(file, message, target=ONE_CLASS):
    with pytest.raises(DataError, match=message) as refusal:
        labels(file, target)
    return options(str(refusal.value))


def notes(scan):
    return " ".join(note for _, note in scan.notes)


# Rows and header


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{1} {2}"),
        ("", "p{0}\t{2}"),
        ("\ufeffFILE;Label\r", "{1};{2}\r\n;\r"),
        ("sep=|\nfile|label", "{1} | {2}\n"),
        ("Survey of May,,\n,,\nid,file,kind", '{0},"{1}", {2}'),
        ("# made by a script\nlabel file", "{2}   {1}"),
        ('"file","label"', '"r{0}","{1}","{2}"'),  # R gives its rows' names no title.
        ("name,path,label", "{1},images/{1},{2}"),
        ("link,id,label", "http://example.invalid/x{0}.jpg,p{0},{2}"),
        ("file,category,label", "{1},leaf,{2}"),
    ],
)
def test_a_table_as_people_save_it_reads_as_a_clean_one(tmp_path, header, row):
    assert labels(write(tmp_path, header, row.format)) == LABELS


@pytest.mark.parametrize("name", ["train.jsonl", "train.json"])
def test_json_has_real_lists_and_objects(tmp_path, name):
    file = write(tmp_path, "", "".format, name=name)
    for spell in (list, lambda tags: {kind: float(kind in tags) for kind in KINDS}):
        records = [{"file": path, "label": spell(tags)} for path, tags in TAGS.items()]
        file.write_text("\n".join(map(json.dumps, records)) if name.endswith("l") else json.dumps(records))
        assert labels(file, Tags()) == TAGS


def test_a_header_without_its_first_title_is_moved_with_a_warning(tmp_path):
    file, scan = write(tmp_path, "12\nBald Smiling Young", lambda n, name, _: f"{name}  1 {n % 2 or -1} -1"), Scan()
    assert labels(file, scan=scan, LABEL_COLUMN="Smiling") == {path: str(n % 2 or -1) for n, path in enumerate(IMAGES)}
    assert "one title less" in notes(scan)
    file, scan = write(tmp_path, "a,b", "{1},1,0".format), Scan()
    assert set(labels(file, Tags(), scan).values()) == {("a",)} and "one title less" in notes(scan)
    file, scan = write(tmp_path, "file,a,b", "{1},1,0".format), Scan()
    assert set(labels(file, Tags(), scan).values()) == {("a",)} and "one title less" not in notes(scan)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label\np0.jpg,rust,bad\np1.jpg,scab", "line 2: it has more cells"),
        ("id,file,a,b\np0.jpg,1,0\np1.jpg,0,1", "has 4 titles, but its rows have 3"),
        ("file,a,b,c\np0.jpg,1,0,0\np1.jpg,1,0", "line 3: it has 3 cells"),
        ("file,a,b,a\np0.jpg,1,0,0", "the same title"),
        ('file,label\np0.jpg,"rust\np1.jpg,scab\np2.jpg,scab\n', "never closed"),
        ("image,label,site\np0.jpg,,x\np1.jpg,rust,y", "line 2: it has no label"),
        ("image,kind\np0.jpg,rust\np1.jpg,NaN", "line 3: its label 'NaN' is a missing value"),
        ("p0.jpg,1\np1.jpg,#DIV/0!", "line 2"),
        ("p1.jpg,07\np1.jpg,7\np0.jpg,rust\n./p0.jpg,scab\np2.jpg,a\np2.jpg,b", "p0.jpg the labels rust and scab"),
        ("file,a,b\np0.jpg,1,0\np1.jpg,1,1", "line 3: it has 2 labels"),
        ("id,label\np0,1\np1,2\nTotal,3", "line 4: there is no Total"),
        ("id,label\ngone,a\np1,b", "seems to be a row too"),
        ("id,file\n1,p0.jpg\n2,p1.jpg", "has no label"),
        ("image,label\n/srv/a/p0.jpg,rust\n/srv/b/p0.jpg,rust", "fit only"),
    ],
)
def test_a_bad_row_is_refused(tmp_path, table, message):
    layouts.write(tmp_path, dict.fromkeys(IMAGES[:3], b"") | {"train.csv": table})
    with pytest.raises(DataError, match=message):
        labels(tmp_path / "train.csv")


# Columns

NUMBERS = {path: str(n) for n, path in enumerate(IMAGES)}
SHIFTED = {IMAGES[(n + 1) % 12]: KINDS[n % 3] for n in range(12)}
FIRST, LAST = dict(list(LABELS.items())[:8]), dict(list(LABELS.items())[4:])
AMBIGUOUS = {
    "file,my kind,grade": ("{1},{2},{0}".format, [LABELS, NUMBERS]),
    "file,class,category": ("{1},{2},{0}".format, [LABELS, NUMBERS]),
    "file,label,label": ("{1},{2},{0}".format, [LABELS, NUMBERS]),
    "left,right,label": (lambda n, name, kind: f"{name},p{(n + 1) % 12}.jpg,{kind}", [LABELS, SHIFTED]),
    "id,url,label": (lambda n, _, kind: f"p{n},https://example.invalid/p{(n + 1) % 12}.jpg,{kind}", [LABELS, SHIFTED]),
    "file,label,split,set": (
        lambda n, name, kind: f"{name},{kind},{'train' if n < 8 else 'val'},{'val' if n < 4 else 'train'}",
        [FIRST, LAST],
    ),
}


@pytest.mark.parametrize("header", AMBIGUOUS)
def test_several_candidates_stop_the_run_and_each_option_works(tmp_path, header):
    row, readings = AMBIGUOUS[header]
    file = write(tmp_path, header, row)
    assert [labels(file, **keys) for keys in offers(file, "several columns")] == readings


@pytest.mark.parametrize("header", ["file,class,category", "left,right,label", "file,label,split,set"])
def test_a_run_that_has_begun_keeps_its_column_among_several(tmp_path, header):
    row, (first, second) = AMBIGUOUS[header]
    file, scan = write(tmp_path, header, row), Scan()
    labels(file, scan=scan, **offers(file, "several columns")[1])
    assert labels(file, fields={"saved_schema": scan.schema}) == second
    assert labels(file, fields={"is_checked": False}) == first  # As a release that saved no schema read it.


def test_one_hot_columns_survive_a_mistyped_flag_and_votes_must_be_named(tmp_path):
    def flags(kind, yes, no):
        return ",".join(yes if each == kind else no for each in KINDS)

    header = ",".join(["file", *KINDS])
    for yes, no in (("1", "0"), ("1", "-1"), ("Yes", "no"), ("x", ""), ("1.0e+00", "0.0e+00"), ('"1,0"', '"0,0"')):
        assert labels(write(tmp_path, header, lambda _, name, kind: f"{name},{flags(kind, yes, no)}")) == LABELS  # noqa: B023
    offers(
        write(tmp_path, header, lambda n, name, kind: f"{name},{flags(kind, '1', '0' if n != 7 else 'O')}"), "line 9"
    )
    file = write(tmp_path, header, lambda _, name, kind: f"{name},{flags(kind, '7', '2')}")
    assert labels(file, **offers(file, r"\(votes for each class")[-1]) == LABELS


def test_uncertain_applies_to_a_single_column(tmp_path):
    file = write(tmp_path, "file,Edema,Mass", lambda n, name, _: f"{name},{['1.0', '0.0', '-1.0', ''][n % 4]},1")
    tags = labels(file, Tags(FlagMeaning("positive")), LABEL_COLUMN="Edema")
    assert list(tags.values()) == [("Edema",), (), ("Edema",), ()] * 3
    classes = labels(file, OneClass(FlagMeaning("ignore")), LABEL_COLUMN="Edema")
    assert classes == {path: "10?0"[n % 4] for n, path in enumerate(IMAGES) if n % 4 != 2}


def write_row_for_each_label(root, title, score):
    def rows(n, name, _):
        return "\n".join(f"{name},{kind},{score(n, int(kind in TAGS[IMAGES[n]]))}" for kind in KINDS)

    return write(root, f"file,label,{title}", rows)


def test_a_row_may_say_that_its_label_is_absent(tmp_path):
    assert labels(write_row_for_each_label(tmp_path, "Confidence", lambda _, flag: flag), Tags()) == TAGS
    assert labels(write_row_for_each_label(tmp_path, "present", lambda _, flag: "x" * flag), Tags()) == TAGS
    file, scan = write_row_for_each_label(tmp_path, "checked", lambda _, flag: flag), Scan()
    labels(file, Tags(), scan)
    assert labels(file, Tags(), **options(scan.doubts[0].message)[0]) == TAGS


def test_one_odd_score_does_not_turn_its_column_off(tmp_path):
    target = Tags(FlagMeaning(min_score=0.5))
    file = write_row_for_each_label(tmp_path, "confidence", lambda n, flag: flag or ("1e-05" if n else 0))
    assert labels(file, target) == TAGS
    for odd in ("?", ""):
        file = write_row_for_each_label(tmp_path, "confidence", lambda n, flag, odd=odd: flag if n else odd)
        offers(file, "line 2", Tags())
    file = write_row_for_each_label(tmp_path, "score", lambda _, flag: 0.1 + 0.8 * flag)
    offers(file, "SCORE_COLUMN", target)
    assert labels(file, target, SCORE_COLUMN="score") == TAGS


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,year,tilt", "{1},1234.5,-{0}"),
        ("file;year;tilt", "{1};1234,5;-{0}"),
        ("file,year,tilt", '{1},"1234,5","-{0},0"'),
        ("file\tyear\ttilt", "{1}\t1,234.50\t-{0}e+00"),
        ("\ufeffid,file,year,tilt,note\r", "7,{1},1234.5,-{0},fine\r\n,,,,\r"),
        ("row,file,mass index,uv_index", "7,{1},1234.5,-{0}"),
        ("file,age,target", '{1},3,"[1234.5, -{0}]"'),
        ("", "{1} 1234.5 -{0}"),
    ],
)
def test_the_columns_of_numbers_are_found(tmp_path, header, row):
    assert labels(write(tmp_path, header, row.format), Numbers()) == {IMAGES[n]: [1234.5, -n] for n in range(12)}


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("file,plot,cover", "{1},{0},{0}%", "several columns that hold numbers"),
        ("file,class,weight", "{1},{0},{0}", "several columns that hold numbers"),
        ("file,label,target", "{1},{0},{0}", "several columns that hold numbers"),
        ("file,year", '{1},"1,900"', "decimal mark or separate thousands"),
        ("file,year", "{1},1900,5", "decimal comma, needs quotes"),
    ],
)
def test_numbers_are_never_left_out_or_taken_on_a_guess(tmp_path, header, row, message):
    offers(write(tmp_path, header, row.format), message, Numbers())


# Images


@pytest.mark.parametrize(
    "cell",
    [
        "/data/upload/3/8f2a1b3c-{1}",
        "/data/local-files/?d=photos/{1}",
        "https://example.invalid/set%201/{1}?signature=abc",
        "s3://bucket/set/{1}",
        "C:\\Users\\me\\photos\\{1}",
        "/home/me/photos/{1}",
    ],
)
def test_paths_from_another_machine_find_the_local_files(tmp_path, cell):
    assert labels(write(tmp_path, "image,label", (cell + ",{2}").format)) == LABELS


@pytest.mark.parametrize("row", ["p{0}.jpg,{2}", "p{0},{2}"])
def test_images_in_several_folders_are_found_or_the_advice_finds_them(tmp_path, row, monkeypatch):
    paths = [f"lot_{n % 2}/p{n}.jpg" for n in range(12)]
    assert list(labels(write(tmp_path / "a", "image,label", row.format, paths))) == paths
    for name, value in (("ALL_CHECKED", 0), ("_CHUNK", 8), ("_STRIDE", 3)):  # As in a long table, a sample is checked.
        monkeypatch.setattr(f"vitkiln.data.sources.tables.images.{name}", value)
    paths = [f"{'images' if n < 18 else 'later, too' if n < 26 else 'more/deep'}/p{n}.jpg" for n in range(32)]
    file = write(tmp_path / "b", "image,label", row.format, paths)
    (advice,) = offers(file, "Name all of their folders")
    assert list(labels(file, IMAGES=json.loads(advice["IMAGES"]))) == paths


def test_a_missing_image_is_never_taken_from_another_split_or_from_the_masks(tmp_path):
    paths = [f"train/{n}.jpg" for n in range(12)]
    file, scan = write(tmp_path, "image,label", "{1},{2}".format, paths), Scan()
    layouts.write(tmp_path, {"test/7.jpg": b"", "masks/7.jpg": b""})
    (tmp_path / "train/7.jpg").unlink()
    assert list(labels(file, scan=scan)) == paths and "line 9: there is no 7.jpg" in notes(scan)
    (tmp_path / "train/8.jpg").unlink()
    offers(file, "2 of its 12 images are missing")
