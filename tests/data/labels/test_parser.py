"""Every ordinary spelling of flags and vectors gives the same labels, in a file's cells and in users' data sets."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.labels.parser import MAX_NESTING, MAX_OBJECT_LENGTH, FlagMeaning
from vitkiln.data.labels.tags import Tags
from vitkiln.data.sources.entries import UNSURE, Scan
from vitkiln.data.sources.labels import LabelFile, clean_label
from vitkiln.utils.errors import DataError

NAMES = ["bent", "dull", "worn"]
TAGS = [[n >> bit & 1 for bit in range(3)] for n in range(24)]
ONE_HOT = [[int(n % 3 == place) for place in range(3)] for n in range(24)]
both_kinds = pytest.mark.parametrize(("target", "truth"), [(Tags(), TAGS), (OneClass(), ONE_HOT)], ids=["tags", "one"])


def named(flags):
    return [name for name, flag in zip(NAMES, flags, strict=True) if flag]


def read(target, labels):
    """The first label is on line 2. A tuple stands for the columns `NAMES`."""
    rows = [(line, line, label) for line, label in enumerate(labels, 2)]
    return [label for *_, label in target.read(rows, LabelFile(Path("labels.csv"), Scan(), NAMES))]


def flags_in(target, labels):
    """A class may be given by its name or its place."""
    places = {name: place for place, name in [*enumerate(NAMES), *enumerate("012")]}
    found = [[label] if isinstance(label, str) else label for label in read(target, labels)]
    return [np.bincount([places[name] for name in names], minlength=3).tolist() for names in found]


def columns(rows):
    return [tuple(map(str, row)) for row in rows]


CELLS = {
    "list": str,
    "tuple": lambda flags: str(tuple(flags)),
    "floats": lambda flags: str(list(map(float, flags))),
    "numpy": lambda flags: str(np.array(flags, float)),
    "numpy's repr": lambda flags: repr(np.array(flags, np.float32)),
    "numpy's scalars": lambda flags: "[" + ", ".join(f"np.int64({flag})" for flag in flags) + "]",
    "tensor": lambda flags: str(torch.tensor([flags]).float()),
    "booleans": lambda flags: str(np.array(flags, bool)),
    "json's booleans": lambda flags: json.dumps(list(map(bool, flags))),
    "exponents": lambda flags: " ".join(f"{flag:.18e}" for flag in flags),
    "commas": lambda flags: ",".join(map(str, flags)),
    "signs": lambda flags: str([2 * flag - 1 for flag in flags]),
    "object": lambda flags: json.dumps(dict(zip(NAMES, map(bool, flags), strict=True))),
    "python's object": lambda flags: str(dict(zip(NAMES, flags, strict=True))),
    "choices": lambda flags: json.dumps({"choices": named(flags)}) if sum(flags) > 1 else "".join(named(flags)),
    "taxonomy": lambda flags: json.dumps({"taxonomy": [["flaw", name] for name in named(flags)]}),
    "result": lambda flags: json.dumps([{"from_name": "flaw", "value": {"choices": named(flags)}}]),
    "boxes": lambda flags: json.dumps([{"x": 1, "rectanglelabels": [name]} for name in named(flags)]),
    "checkboxes": lambda flags: json.dumps({"flaw": dict.fromkeys(named(flags), True)}),
    "present": lambda flags: json.dumps([{"label": name, "present": name in named(flags)} for name in NAMES]),
}


@both_kinds
def test_a_cell_reads_the_same_in_a_file_and_in_a_users_set(target, truth):
    expected = [tuple(np.flatnonzero(row)) if target.lists_labels else row.index(1) for row in truth]
    for spelling, spell in CELLS.items():
        cells = list(map(spell, truth))
        assert flags_in(target, cells) == truth, spelling
        assert [target.from_item(cell, {"bent": 0, "dull": 1, "worn": 2}) for cell in cells] == expected, spelling


@both_kinds
def test_columns_of_flags(target, truth):
    for spellings in ("0 1", "0.0 1.0", "-1 1", "no Yes", " x", "0.000e+00 1.000e+00", "0,0 1,0"):
        rows = [[spellings.split(" ")[flag] for flag in row] for row in truth]
        assert flags_in(target, columns(rows)) == truth, spellings


@pytest.mark.parametrize("bad", ["2", "O", "0.5", "-1"])
def test_one_bad_flag_is_refused_by_its_line(bad):
    rows = [*ONE_HOT[:20], [1, bad, 0], *ONE_HOT[21:]]
    for target in (Tags(), OneClass()):
        for labels in (columns(rows), map(str, rows)):
            with pytest.raises(DataError, match="line 22"):
                read(target, labels)


def test_an_empty_vector_does_not_change_the_others():
    assert flags_in(Tags(), [str(row) if any(row) else "" for row in TAGS]) == TAGS


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("[1, 0]", "it has 2 values"),
        ("[1 0 ... 0]", "left out the middle"),
        ('{"a": ' * (MAX_NESTING + 2) + "1" + "}" * (MAX_NESTING + 2), "nested more than"),
        ('{"a": "' + "a" * MAX_OBJECT_LENGTH + '"}', "longer than"),
        ('{"a": len("b")}', "not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_cell_is_refused_by_its_line(cell, message):
    with pytest.raises(DataError, match=f"line 26: .*{message}"):
        read(Tags(), [*map(str, TAGS), cell])


def test_lists_of_class_numbers_are_no_vectors_but_pairs_of_flags_are():
    assert flags_in(Tags(), [str(np.flatnonzero(row).tolist()) for row in TAGS]) == TAGS
    assert read(Tags(), [["1", "0"], ["0", "1"], ["1", "1"], ["0", "0"]]) == [("0",), ("1",), ("0", "1"), ()]


@pytest.mark.parametrize("pattern", ["tensor({})", "np.int64({})", "[{}]"])
def test_a_class_number_as_programs_print_it(pattern):
    assert read(OneClass(), map(pattern.format, range(3))) == ["0", "1", "2"]


def test_a_number_is_one_class_however_it_is_written():
    assert set(map(clean_label, ["12", "12.0", "12,00", "+12", "1.200e+01", "\uff11\uff12", " 12\u00a0"])) == {"12"}


def test_votes_choose_a_class_or_pass_a_threshold():
    votes = columns([1 + 6 * flag for flag in row] for row in ONE_HOT)
    assert flags_in(OneClass(), votes) == ONE_HOT
    with pytest.raises(DataError, match="MIN_SCORE"):
        read(Tags(), votes)
    assert flags_in(Tags(FlagMeaning(min_score=5)), votes) == ONE_HOT
    with pytest.raises(DataError, match="REGRESSION"):
        read(OneClass(), columns([1.5 + n, 7.25, 0] for n in range(9)))


def test_scores_inside_a_cell_count():
    def votes(flags):
        return str([place + 5 * flag for place, flag in enumerate(flags)])  # They all differ, as class numbers would.

    def annotations(flags):
        return json.dumps([{"label": name, "score": 0.7 if name in named(flags) else 0.2} for name in NAMES])

    assert flags_in(OneClass(), map(votes, ONE_HOT)) == ONE_HOT
    assert flags_in(Tags(FlagMeaning(min_score=4)), map(votes, TAGS)) == TAGS
    assert flags_in(Tags(FlagMeaning(min_score=0.5)), map(annotations, TAGS)) == TAGS


@pytest.mark.parametrize(
    ("meaning", "first"),
    [("negative", ("dull",)), ("positive", ("bent", "dull")), ("ignore", (UNSURE + "bent", "dull"))],
)
def test_minus_one_beside_blanks_means_what_the_user_says(meaning, first):
    rows = [("-1", "1", ""), ("1", "", "")]
    with pytest.raises(DataError, match=r"line 2: -1 for bent.*\n.*DATA\.TABLE\.UNCERTAIN"):
        read(Tags(), rows)
    assert read(Tags(FlagMeaning(meaning)), rows) == [first, ("bent",)]
