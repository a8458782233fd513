"""The classes that each row names, in any spelling and with any separator. Tables, shards and users' data share it."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from vitkiln.data.labels.cells import (
    TAG_SEPARATORS,
    Scores,
    from_python,
    is_bracketed,
    parse_bracketed,
    split_cell,
    unwrapped,
)
from vitkiln.data.labels.flags import FLAGS, VOTES, FlagMeaning, form_of, parse_score
from vitkiln.data.sources.entries import UNSURE, as_opts, is_number
from vitkiln.data.sources.labels import ImageT, LabelFile, Place, Written
from vitkiln.utils.errors import DataError, indented

Parsed = list[str] | Scores
Split = Callable[[str], list[str]]  # For a cell without brackets.


def given_separator(file: LabelFile) -> str:
    return {"space": " ", "none": ""}.get(file.tag_separator.lower(), file.tag_separator)


def choose_separators(cells: Collection[str], a_row_a_label: bool, file: LabelFile) -> str:
    plain = {cell for cell in cells if not is_bracketed(cell)}
    chosen = given_separator(file) if file.tag_separator else _guess(plain, a_row_a_label, file)
    file.scan.found["tag separator"] = chosen
    return chosen


def _guess(cells: set[str], a_row_a_label: bool, file: LabelFile) -> str:
    earlier = file.earlier.get("tag separator")
    used = [separator for separator in TAG_SEPARATORS if any(separator in cell for cell in cells)]
    if earlier in used or (earlier == " " and not used and any(" " in cell for cell in cells)):
        return str(earlier)
    if len(used) == 1 and not a_row_a_label:
        return used[0]
    # If the rest of the data is separated otherwise, a space belongs to a label.
    if not used and (a_row_a_label or earlier is not None or not any(" " in cell for cell in cells)):
        return ""
    if not used and _spaces_separate(cells):
        file.scan.note(f"{file.origin}: taking spaces to separate labels. See DATA.TABLE.TAG_SEPARATOR.", logging.INFO)
        return " "
    readings = indented(as_opts("DATA.TABLE.TAG_SEPARATOR", name) for name in (*(used or ["space"]), "none"))
    raise DataError(f"{file.origin}: it is not clear what separates the labels in a cell. Choose one:{readings}")


def _spaces_separate(cells: set[str]) -> bool:
    """They do if most of the words recur in other company. Those of "big cat" would not."""
    uses = Counter(word for cell in cells for word in set(cell.split()))
    words = {word for cell in cells if " " in cell for word in cell.split()}
    are_numbers = all(is_number(word) or parse_score(word) is not None for word in words)
    return are_numbers or sum(uses[word] > 1 for word in words) > 0.75 * len(words)


def read_lists(
    rows: Iterable[tuple[Place, ImageT, Written]],
    file: LabelFile,
    meaning: FlagMeaning,
    choose_split: Callable[[Collection[str], bool], Split],
    several: bool,
) -> Iterator[tuple[Place, ImageT, list[str]]]:
    """`choose_split` gets the cells without brackets, and whether some image has several rows."""
    numbers: dict[tuple[type, Any], int] = {}  # Of each distinct label as it is written.
    places: list[Place] = []  # Where each of those first stands.
    listed = []
    for place, image, written in rows:
        key = type(written), unwrapped(written) if isinstance(written, str) else tuple(map(sys.intern, written))
        listed.append((place, image, number := numbers.setdefault(key, len(numbers))))
        places += [place] * (number == len(places))
    counts = Counter(number for *_, number in listed)
    has_several_rows = len({row[1:] for row in listed}) > len({image for _, image, _ in listed})
    split = choose_split({cell for kind, cell in numbers if kind is str and not is_bracketed(cell)}, has_several_rows)

    def each(convert: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        for place, item in zip(places, items, strict=True):
            try:
                yield convert(item)
            except ValueError as problem:
                raise file.error(place, f"{problem}{'' if 'DATA.' in str(problem) else '. Correct it.'}") from None

    parsed: list[Parsed] = list(each(lambda key: _parse(key[1], key[0], file.titles, split), numbers))
    lists = [(cell, counts[number]) for number, cell in enumerate(parsed) if isinstance(cell, list) and any(cell)]
    # Only vectors have scores, and only vectors give one class to an image with several numbers.
    expects_vectors = not several or (meaning.min_score is not None and "score column" not in file.scan.found)
    if width := _vector_width(lists, file.earlier.get("cells"), expects_vectors):
        file.scan.found["cells"] = width
        parsed = list(each(lambda cell: _as_vector(cell, width), parsed))
    elif lists and several:
        file.scan.found["cells"] = "names"
    scores = [(cell, counts[number]) for number, cell in enumerate(parsed) if isinstance(cell, Scores)]
    if any(cell.are_listed for cell, _ in scores):
        file.scan.found["score column"] = "in the cells"
    scores = [(cell, count) for cell, count in scores if not cell.are_listed]
    form = form_of(scores, file.earlier.get("flags"))
    names = list(each(lambda cell: cell if isinstance(cell, list) else meaning.names_in(cell, form, several), parsed))
    if scores:
        try:
            meaning.check_mix({text for cell, _ in scores for text in cell.values})
        except ValueError as problem:
            raise DataError(f"{file.origin}: {problem}.") from None
        _note_form(scores, form, file, picks_one=not several and meaning.min_score is None)
    if form != VOTES and not meaning.uncertain:
        _doubt_blanks(
            [(place, cell) for place, cell in zip(places, parsed, strict=True) if isinstance(cell, Scores)], file
        )
    if left_out := sum(counts[number] for number, own in enumerate(names) if own == [UNSURE]):
        file.scan.note(f"{file.origin}: leaving out {left_out} images whose class is uncertain", logging.INFO)
    return ((place, image, names[number]) for place, image, number in listed)


def _parse(cell: Any, kind: type, titles: Sequence[str], split: Split) -> Parsed:
    if kind is tuple:
        return Scores(titles, cell)
    if kind is list:
        return from_python(cell)
    return parse_bracketed(cell) if is_bracketed(cell) else split(cell)


def _vector_width(lists: list[tuple[list[str], int]], earlier: int | str | None, expects_vectors: bool) -> int:
    """0 if the cells list classes, which may be numbers too. But such lists name no class twice, and no fraction."""
    numeric = [(cell, count) for cell, count in lists if len(cell) > 1 and None not in map(parse_score, cell)]
    lengths: Counter[int] = Counter()
    for cell, count in numeric:
        lengths[len(cell)] += count
    total = sum(count for _, count in lists)
    if 2 * lengths.total() <= total:
        return 0
    width = lengths.most_common(1)[0][0]
    if width == earlier:
        return width

    def is_telling(cell: list[str]) -> bool:
        values = list(map(parse_score, cell))
        is_descending = values == [1, 0] and lengths[2] == total and earlier != "names"
        return is_descending or len(set(values)) < len(values) or not all(re.fullmatch(r"\w+", item) for item in cell)

    only_flags = all(parse_score(item) in (0, 1, -1) for cell, _ in numeric for item in cell)
    telling = sum(count for cell, count in numeric if is_telling(cell))
    is_vectors = telling > 0 if only_flags else telling > 1 and 10 * telling >= total and 2 * lengths[width] > total
    if not (is_vectors or (expects_vectors and lengths[width] == total and not only_flags)):
        return 0
    return earlier if isinstance(earlier, int) else width  # Another width than training's is then refused.


def _as_vector(cell: Parsed, width: int) -> Parsed:
    if isinstance(cell, Scores) or not any(cell):
        return cell
    if len(cell) != width:
        raise ValueError(f"it has {len(cell)} values, and the other vectors have {width}")
    return Scores(list(map(str, range(width))), cell)


def _doubt_blanks(rows: list[tuple[Place, Scores]], file: LabelFile) -> None:
    """Beside ticks a blank means no. But where no is written out, a blank may be a value that is missing."""
    place = next((place for place, scores in rows if "" in scores.values), None)
    if place is not None and any(parse_score(text) == 0 for _, scores in rows for text in scores.values):
        problem = (
            "a flag is blank, although others are written as no. It would count as no. Write n/a if it is unknown."
        )
        file.scan.doubt("odd_labels", str(file.error(place, problem)))


def _note_form(rows: list[tuple[Scores, int]], form: str, file: LabelFile, picks_one: bool) -> None:
    has_minus = any(parse_score(text) == -1 for scores, _ in rows for text in scores.values)
    file.scan.found["flags"] = "1, 0 and -1" if form == FLAGS and has_minus else form
    if form != VOTES or not picks_one:
        return
    sums = {round(sum(parse_score(text) or 0 for text in scores.values), 1) for scores, _ in rows}
    message = f"{file.origin}: each image's class is the one with the highest value."
    message += "" if len(sums) == 1 else " If the values are numbers to predict, set DATA.REGRESSION."
    file.scan.note(message, logging.INFO if len(sums) == 1 else logging.WARNING)


def names_in_item(label: Any, classes: Collection[str], meaning: FlagMeaning, several: bool) -> list[str]:
    """For a user's data set. Its classes are known, so numbers are a vector, with a value for each of them."""
    if isinstance(label, str) and label not in classes:
        label = unwrapped(label.strip())
        cell = parse_bracketed(label) if is_bracketed(label) else split_cell(label, TAG_SEPARATORS)
        is_one = isinstance(cell, list) and len(cell) == 1 and cell[0] not in classes
        parsed: Parsed = label.split() if is_one and not is_bracketed(label) else cell
    else:
        parsed = [label] if isinstance(label, str) else from_python(label)
    is_text = isinstance(label, str | dict) or all(isinstance(item, str) for item in label or ())
    if isinstance(parsed, list):
        if is_text and all(name in classes for name in filter(None, parsed)) and len(set(parsed)) == len(parsed):
            return list(filter(None, parsed))
        if len(parsed) != len(classes) or None in map(parse_score, parsed):
            if is_text and (unknown := [name for name in parsed if name and name not in classes]):
                raise ValueError(f"{unknown[0]} is not among the classes")
            if is_text:
                return parsed
            raise ValueError(f"it is not a value for each of the {len(classes)} classes")
        parsed = Scores(list(classes), parsed)
    if unknown := [name for name in parsed.names if name not in classes]:
        raise ValueError(f"{unknown[0]} is not among the classes")
    return meaning.names_in(parsed, form_of([(parsed, 2)]), several)
