"""The parser that classes and tags share. It turns cells that list, flag or score classes into the classes' names.

First each cell is split into names or `Scores`. Then all cells together tell whether lists of numbers are vectors, and
whether the values are flags or votes. Last, `FlagMeaning` picks the classes from each cell's scores.
"""

import ast
import json
import logging
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from vitkiln.data.sources.entries import UNSURE, as_opts
from vitkiln.data.sources.labels import ImageT, LabelFile, LabelRows, Place, RawRows, is_blank, parse_score
from vitkiln.data.sources.tables.columns import LABEL_TITLES
from vitkiln.utils.errors import DataError, indented

TAG_SEPARATORS = ",;|"
MAX_OBJECT_LENGTH, MAX_NESTING = 1 << 20, 20
# How a table writes its scores. A run's saved schema has one of these under "flags".
FLAGS, FLAGS_WITH_UNSURE, SIGNS, VOTES = "1 and 0", "1, 0 and -1", "1 and -1", "votes"

# The fields in which annotation tools put the labels, most telling first.
_LABEL_FIELDS = ("choices", "taxonomy", "rectanglelabels", "polygonlabels", "labels", "label", "tags", "class",
                 *LABEL_TITLES, "classes", "value", "result", "name")  # fmt: skip
_SCORE_FIELDS = ("present", "presence", "is_present", "confidence", "score", "probability")
_SCORE_TEXT = re.compile(r"[-+\d.e]*|true|false|yes|no", re.IGNORECASE)
_ARRAY = re.compile(r"(?:\w+\.)?(?:array|tensor)\((\[.*\]|[-\d.]+)(?:,\s*\w+=[^,]+)*\)", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)|np\.(True|False)_")
_OBJECT_OR_NESTED_LIST = re.compile(r"""[\[\s]*\{\s*(['"]).*?\1\s*:|\[\s*\[""")
_UNCERTAIN_ADVICE = "Say how it counts:" + indented(
    as_opts("DATA.TABLE.UNCERTAIN", meaning) for meaning in ("ignore", "negative", "positive")
)


class Scores(NamedTuple):
    """A flag, a count of votes or a probability for each of some classes."""

    names: Sequence[str]
    values: Sequence[str]
    is_sparse: bool = False  # Only the labels that an annotation tool found or checked are there.


Parsed = list[str] | Scores


def is_bracketed(cell: str) -> bool:
    return cell[:1] + cell[-1:] in ("[]", "()", "{}")


def split_cell(cell: str, separators: str) -> list[str]:
    """Split a cell at any of the `separators` or, if it has brackets, as Python prints a list and NumPy an array."""
    if is_bracketed(cell):
        item = r"""(['"])(.*?)\1|([^\s,'"][^,]*)""" if "," in cell else r"""(['"])(.*?)\1|([^\s'"]+)"""
        return [quoted or bare.strip() for _, quoted, bare in re.findall(item, cell[1:-1])]
    return [tag.strip() for tag in re.split(f"[{re.escape(separators)}]", cell)] if separators else [cell]


def unwrap(cell: str) -> str:
    """Remove what Python, NumPy and torch print around values: `array([[np.int64(1), 0]])` becomes `[1, 0]`."""
    if cell == "set()":
        return "[]"
    if array := _ARRAY.fullmatch(cell):
        cell = array[1]
    cell = _NUMPY_SCALAR.sub(r"\1\2", cell)
    return cell[1:-1] if cell[:2] + cell[-2:] == "[[]]" and cell.count("[") == 2 else cell


def parse_bracketed(cell: str) -> Parsed:
    """Parse a list, or an object in JSON or as Python prints it. Raise a ValueError that says what is wrong."""
    has_escapes = cell[0] == "[" and "\\u" in cell
    if not (has_escapes or _OBJECT_OR_NESTED_LIST.match(cell)):
        items = split_cell(cell, "")
        if "..." in items:
            raise ValueError("NumPy left out the middle of this vector when it printed it")
        return items
    if len(cell) > MAX_OBJECT_LENGTH:
        raise ValueError(f"its object is longer than {MAX_OBJECT_LENGTH:,} characters")
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return _parse_value(value)
    raise ValueError(f"{cell!r:.80} is not valid JSON")


def _parse_value(value: Any, depth: int = 0) -> Parsed:
    """Return the names or scores in a Python value, which may be nested."""
    if depth > MAX_NESTING:
        raise ValueError(f"its label is nested more than {MAX_NESTING} deep")
    if isinstance(value, Mapping):
        return _parse_object({str(name): item for name, item in value.items()}, depth + 1)
    if value is None:
        return [""] if depth else []
    if isinstance(value, str) and value[:1] in ("[", "{") and is_bracketed(value) and depth == 1:
        return parse_bracketed(value)  # The readers of JSON files hand the items of a list on as text.
    if not isinstance(value, list | tuple | set):
        return [str(value).strip(" \t\r\n")]

    parts = [_parse_value(item, depth + 1) for item in value]
    if len(parts) == 1:
        return parts[0]
    if not any(isinstance(part, Scores) for part in parts):
        return [name for part in parts if isinstance(part, list) for name in part]
    scored = [part if isinstance(part, Scores) else Scores(part, ["1"] * len(part), True) for part in parts]
    if not all(part.is_sparse for part in scored):
        raise ValueError(f"it has several objects with flags: {value!s:.80}")
    names = [name for part in scored for name in part.names]
    return Scores(names, [score for part in scored for score in part.values], is_sparse=True)


def _parse_object(fields: dict[str, Any], depth: int) -> Parsed:
    """Parse an annotation tool's object, such as `{"choices": ["coat"]}`, or one of flags, such as `{"coat": 1}`."""
    lower = {name.lower(): value for name, value in fields.items()}
    label_field = next((name for name in _LABEL_FIELDS if name in lower), None)
    are_scores = all(
        not isinstance(value, Mapping | list | str) or _SCORE_TEXT.fullmatch(str(value)) for value in fields.values()
    )
    # Among several flags, a field such as "target" is a class like the others.
    if label_field and (not are_scores or len(fields) == 1 or label_field == "label"):
        value = lower[label_field]
        if label_field == "taxonomy" and isinstance(value, list):  # Each label is a path from the root of a tree.
            value = [path[-1] if isinstance(path, list) and path else path for path in value]
        names = _parse_value(value, depth + 1)
        score = next((lower[name] for name in _SCORE_FIELDS if lower.get(name) is not None), None)
        if score is None or isinstance(names, Scores):
            return names
        return Scores(names, [str(score)] * len(names), is_sparse=True)
    if are_scores:
        return Scores(list(fields), ["" if value is None else str(value) for value in fields.values()])
    if len(fields) == 1:
        return _parse_value(next(iter(fields.values())), depth + 1)
    raise ValueError(f"it is not clear which of the fields {', '.join(fields):.80} holds the label")


@dataclass(frozen=True)
class FlagMeaning:
    """`DATA.TABLE.UNCERTAIN` and `DATA.TABLE.MIN_SCORE`. The methods raise a ValueError for a value that is unclear."""

    uncertain: str | None = None
    min_score: float | None = None

    def select(self, scores: Scores, form: str, multi_label: bool) -> list[str]:
        """Return the classes that an image has. One that is not to count begins with `UNSURE`.

        Unless the data is `multi_label`, `[UNSURE]` stands for an image that is to be left out.
        """
        pairs = zip(scores.names, scores.values, strict=True)
        if scores.is_sparse:
            names = [name for label, score in pairs for name in self.if_present(label, score)]
        elif form == VOTES and not multi_label and self.min_score is None:
            return self._with_most_votes(scores.names, [self._value(*pair) for pair in pairs])
        else:
            names = [name for label, text in pairs for name in self._if_flagged(label, self._value(label, text), form)]
        if multi_label or not names:
            return names
        return [name for name in names if not name.startswith(UNSURE)] or [UNSURE]

    def if_present(self, label: str, score: str) -> list[str]:
        """Return `[label]`, or nothing if the score that a row or an annotation gives it says that it is absent."""
        value = self._value("its score", score)
        if self.min_score is None and not self._is_unsure(value):
            return [label] if self._is_present(value) else []
        return self._if_flagged(label, value, FLAGS)

    def as_class(self, flag: str) -> str | None:
        """Return the class 0 or 1 for a single column of flags, or None if the image is to be left out."""
        names = self._if_flagged("its label", self._value("its label", flag), FLAGS)
        if not names:
            return "0"
        return None if names[0].startswith(UNSURE) else "1"

    def check_mix(self, values: Collection[str]) -> None:
        """Refuse flags with both -1 and n/a. One key says what both mean, but only one of them may mean unsure."""
        missing = sorted(text for text in values if text and is_blank(text))
        if missing and -1 in map(parse_score, values) and self.uncertain != "negative":
            raise ValueError(f"its flags have both -1 and {missing[0]}. Write -1 wherever one is unsure, and 0 for no")

    def _value(self, name: str, text: str) -> float:
        """Parse a score. An empty cell is 0, and one that says that its value is missing is NaN."""
        if (value := parse_score(text)) is None:
            raise ValueError(f"{text!r:.40} for {name} is neither a flag nor a number")
        if text and math.isnan(value) and not self.uncertain:
            raise ValueError(f"{text!r} for {name} is neither yes nor no. {_UNCERTAIN_ADVICE}")
        return value if text else 0

    def _is_unsure(self, value: float) -> bool:
        return bool(self.uncertain) and (value == -1 or math.isnan(value))

    def _is_present(self, score: float) -> bool:
        if 0 < score < 0.5:
            raise ValueError(
                f"a score of {score:g} may mean that the label is absent. Give the least that means present, such as "
                "--opts DATA.TABLE.MIN_SCORE 0.5"
            )
        return score > 0

    def _if_flagged(self, name: str, value: float, form: str) -> list[str]:
        if self._is_unsure(value):
            return {"positive": [name], "ignore": [UNSURE + name], "negative": []}[str(self.uncertain)]
        if value == -1 and form != SIGNS:
            raise ValueError(f"-1 for {name} stands beside 0 or blanks, so it may mean unsure. {_UNCERTAIN_ADVICE}")
        if self.min_score is None and value not in (0, 1, -1):
            raise ValueError(
                f"{value:g} for {name} is neither 0 nor 1. For votes or probabilities, set DATA.TABLE.MIN_SCORE to the "
                "least that means yes. For numbers to predict, set DATA.REGRESSION"
            )
        return [name] if value >= (self.min_score or 1) else []

    def _with_most_votes(self, names: Sequence[str], values: list[float]) -> list[str]:
        values = [0 if math.isnan(value) else value for value in values]
        are_votes, are_probabilities = all(value % 1 == 0 for value in values), abs(sum(values) - 1) < 0.05
        if min(values) < 0 or not (are_votes or are_probabilities):
            raise ValueError("its values are neither votes nor probabilities. To predict them, set DATA.REGRESSION")
        winners = [name for name, value in zip(names, values, strict=True) if value == max(values) > 0]
        return winners if len(winners) < 2 else self._of_tie(winners)

    def _of_tie(self, names: list[str]) -> list[str]:
        if self.uncertain == "ignore":
            return [UNSURE]
        options = [
            f"{as_opts('DATA.TABLE.UNCERTAIN', 'ignore')}    (leave out the images with a tie)",
            f"{as_opts('DATA.REGRESSION', 'true')}    (predict the values)",
        ]
        tied = " and ".join(names)
        raise ValueError(f"the votes for {tied} are tied. Correct them, or choose one:{indented(options)}")


@dataclass(eq=False)
class _Cell:
    """One distinct label, which many rows may share. Each step of the parser replaces its value."""

    value: Any
    place: Place  # Of its first row.
    rows: int = 0


class LabelParser(Generic[ImageT]):
    """Holds all rows of a table or a series of shards, because what one cell means depends on the others."""

    def __init__(self, rows: RawRows[ImageT], file: LabelFile) -> None:
        self._file = file
        self._rows: list[tuple[Place, ImageT, _Cell]] = []
        cells: dict[Any, _Cell] = {}
        for place, image, raw in rows:
            key = unwrap(raw) if isinstance(raw, str) else tuple(map(sys.intern, raw))
            if (cell := cells.get(key)) is None:
                cell = cells[key] = _Cell(raw if isinstance(raw, list) else key, place)
            cell.rows += 1
            self._rows.append((place, image, cell))
        self._cells = list(cells.values())
        # What the separator between tags is chosen from.
        self.texts = {key for key in cells if isinstance(key, str)}
        self.has_row_per_label = len({row[1:] for row in self._rows}) > len({image for _, image, _ in self._rows})

    def parse(
        self, split: Callable[[str], list[str]], meaning: FlagMeaning, multi_label: bool
    ) -> LabelRows[ImageT, list[str]]:
        """Return each row with the classes that it names. `split` divides a cell without brackets."""
        file, schema = self._file, self._file.scan.schema
        self._apply(lambda raw: _parse_raw(raw, file.titles, split))

        # Only vectors have scores, and only vectors give one class to an image with several numbers.
        expects_vectors = not multi_label or (meaning.min_score is not None and "score column" not in schema)
        lists = [cell for cell in self._cells if isinstance(cell.value, list) and any(cell.value)]
        if width := _vector_width(lists, file.saved_schema.get("cells"), expects_vectors):
            schema["cells"] = width
            self._apply(lambda parsed: _as_vector(parsed, width))
        elif lists and multi_label:
            schema["cells"] = "names"

        scored = [_Cell(cell.value, cell.place, cell.rows) for cell in self._cells if isinstance(cell.value, Scores)]
        dense = [cell for cell in scored if not cell.value.is_sparse]
        if len(dense) < len(scored):
            schema["score column"] = "in the cells"
        form = _form_of_scores(dense, file.saved_schema.get("flags"))
        self._apply(lambda parsed: parsed if isinstance(parsed, list) else meaning.select(parsed, form, multi_label))
        if dense:
            schema["flags"] = form
        _check_scores(scored, form, meaning, file)
        if form == VOTES and not multi_label and meaning.min_score is None:
            _note_votes(dense, file)
        if left_out := sum(cell.rows for cell in self._cells if cell.value == [UNSURE]):
            file.scan.note(f"{file.origin}: leaving out {left_out} images whose class is uncertain", logging.INFO)
        return ((place, image, cell.value) for place, image, cell in self._rows)

    def _apply(self, step: Callable[[Any], Any]) -> None:
        for cell in self._cells:
            try:
                cell.value = step(cell.value)
            except ValueError as problem:
                advice = "" if "DATA." in str(problem) else ". Correct it."
                raise self._file.error(cell.place, f"{problem}{advice}") from None


def _parse_raw(raw: Any, columns: Sequence[str], split: Callable[[str], list[str]]) -> Parsed:
    if isinstance(raw, tuple):
        return Scores(columns, raw)
    if isinstance(raw, list):
        return _parse_value(raw)
    return parse_bracketed(raw) if is_bracketed(raw) else split(raw)


def _vector_width(lists: list[_Cell], saved: int | str | None, expects_vectors: bool) -> int:
    """Return the length of the vectors in the cells, or 0 if the cells list classes, which may be numbers too."""
    total = sum(cell.rows for cell in lists)
    numeric = [cell for cell in lists if len(cell.value) > 1 and None not in map(parse_score, cell.value)]
    rows_by_length: Counter[int] = Counter()
    for cell in numeric:
        rows_by_length[len(cell.value)] += cell.rows
    if 2 * rows_by_length.total() <= total:
        return 0
    width, rows_of_width = rows_by_length.most_common(1)[0]
    if width == saved:
        return width

    def cannot_list_classes(items: list[str]) -> bool:
        """Return whether the lists cannot be class numbers.

        A list of those has no repeat, fraction or sign. It would hardly be [1, 0] among only pairs.
        """
        values = list(map(parse_score, items))
        is_descending = values == [1, 0] and rows_by_length[2] == total and saved != "names"
        return is_descending or len(set(values)) < len(values) or not all(re.fullmatch(r"\w+", item) for item in items)

    vector_rows = sum(cell.rows for cell in numeric if cannot_list_classes(cell.value))
    if all(parse_score(item) in (0, 1, -1) for cell in numeric for item in cell.value):
        are_vectors = vector_rows > 0
    else:
        are_common = vector_rows > 1 and 10 * vector_rows >= total and 2 * rows_of_width > total
        are_vectors = are_common or (expects_vectors and rows_of_width == total)
    if not are_vectors:
        return 0
    return saved if isinstance(saved, int) else width  # Another width than training's is then refused.


def _as_vector(parsed: Parsed, width: int) -> Parsed:
    if isinstance(parsed, Scores) or not any(parsed):
        return parsed
    if len(parsed) != width:
        raise ValueError(f"it has {len(parsed)} values, and the other vectors have {width}")
    return Scores(list(map(str, range(width))), parsed)


def _form_of_scores(cells: list[_Cell], saved: str | None) -> str:
    """Return whether the scores are flags, signs or votes. A few odd values make no votes: they are mistakes."""
    values = {text: parse_score(text) for cell in cells for text in cell.value.values}
    votes = {text for text, value in values.items() if value and value > 0 and value != 1}
    rows_with_votes = sum(cell.rows for cell in cells if not votes.isdisjoint(cell.value.values))
    if (rows_with_votes > 1 and 4 * rows_with_votes >= sum(cell.rows for cell in cells)) or (saved == VOTES and votes):
        return VOTES
    if -1 not in values.values():
        return FLAGS
    # A small split of data that has 1, 0 and -1 may well lack the 0.
    return SIGNS if set(values.values()) <= {1, -1, None} and saved != FLAGS_WITH_UNSURE else FLAGS_WITH_UNSURE


def _check_scores(cells: list[_Cell], form: str, meaning: FlagMeaning, file: LabelFile) -> None:
    try:
        meaning.check_mix({text for cell in cells if not cell.value.is_sparse for text in cell.value.values})
    except ValueError as problem:
        raise DataError(f"{file.origin}: {problem}.") from None
    # Beside ticks a blank means no. But where no is written out, a blank may be a value that is missing.
    blank = next((cell for cell in cells if "" in cell.value.values), None)
    writes_no = any(parse_score(text) == 0 for cell in cells for text in cell.value.values)
    if blank and writes_no and form != VOTES and not meaning.uncertain:
        doubt = "a flag is blank, although others are written as no. It would count as no. Write n/a if it is unknown."
        file.scan.doubt("odd_labels", str(file.error(blank.place, doubt)))


def _note_votes(cells: list[_Cell], file: LabelFile) -> None:
    sums = {round(sum(parse_score(text) or 0 for text in cell.value.values), 1) for cell in cells}
    message = f"{file.origin}: each image's class is the one with the highest value."
    if len(sums) == 1:
        file.scan.note(message, logging.INFO)
    else:
        file.scan.note(f"{message} If the values are numbers to predict, set DATA.REGRESSION.")


def parse_item_label(label: Any, classes: Collection[str], meaning: FlagMeaning, multi_label: bool) -> list[str]:
    """Return the classes that a label of a user's data set names, or raise a ValueError.

    The classes are known, so numbers are a vector, with a value for each of them.
    """
    parsed = _parse_item_text(label, classes) if isinstance(label, str) else _parse_value(label)
    if isinstance(parsed, list):
        is_text = isinstance(label, str | dict) or all(isinstance(item, str) for item in label or ())
        are_names = is_text and len(set(parsed)) == len(parsed) and all(name in classes for name in parsed if name)
        if not are_names and len(parsed) == len(classes) and None not in map(parse_score, parsed):
            parsed = Scores(list(classes), parsed)
        elif not is_text:
            raise ValueError(f"it is not a value for each of the {len(classes)} classes")
    names = parsed.names if isinstance(parsed, Scores) else list(filter(None, parsed))
    if unknown := [name for name in names if name not in classes]:
        raise ValueError(f"{unknown[0]} is not among the classes")
    if isinstance(parsed, list):
        return list(names)
    # With no other rows to go by, this one counts as two, so that its votes are not taken for a mistake.
    return meaning.select(parsed, _form_of_scores([_Cell(parsed, "", rows=2)], None), multi_label)


def _parse_item_text(text: str, classes: Collection[str]) -> Parsed:
    if text in classes:
        return [text]
    text = unwrap(text.strip())
    if is_bracketed(text):
        return parse_bracketed(text)
    names = split_cell(text, TAG_SEPARATORS)
    return text.split() if len(names) == 1 and names[0] not in classes else names
