"""A table's header and rows, from CSV, TSV, text, JSON Lines or JSON."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vitkiln.data.sources.entries import NoLabels, Scan, is_image, is_number, is_unreadable_image
from vitkiln.data.sources.tables.table import TEXT_SUFFIXES, Table
from vitkiln.utils.errors import DataError

MAX_JSON_BYTES = 1 << 29  # JSON is read whole, which takes several times its size in memory.
SAMPLE_ROWS = 1000  # The columns are chosen from this many rows.
_MOST_HEADER_LINES = 20
_DELIMITERS = ("\t", ";", ",", "|")  # The least likely to be part of a cell comes first.
# The other ways to split a line: at all white space, only before a label or after a path that has spaces, or nowhere.
SPACES, _LAST_SPACE, _FIRST_SPACE, _NOWHERE = "spaces", "last space", "first space", "nowhere"
_OPEN_QUOTE = re.compile(r'(^|[\t;,|]) *"([^"]|"")*$')

Line = tuple[int, str]  # With its number.
Row = tuple[int, list[Any]]  # Its line number and cells. From JSON, a cell may be a list of texts.
IsPath = Callable[[Any], bool]  # Whether a cell names an image.


class Rows(NamedTuple):
    header: list[str]  # Empty if the file has none.
    sample: list[Row]  # The first rows.
    rest: Iterator[Row]
    separator: str = ""  # Of a text file.

    def all(self) -> Iterator[Row]:
        return itertools.chain(self.sample, self.rest)


def read_rows(table: Table, scan: Scan, is_path: IsPath) -> Rows:
    """Open a table, and read its header and first rows."""
    if table.file.suffix.lower() in TEXT_SUFFIXES:
        header, rows, separator = _read_text(table, scan, is_path)
        return Rows(header, list(itertools.islice(rows, SAMPLE_ROWS)), rows, separator)
    read = _read_json if table.file.suffix.lower() == ".json" else _read_json_lines
    records = read(table.file, scan)
    first = list(itertools.islice(records, SAMPLE_ROWS))
    # Where a label may be blank, its field may be missing from all of the first records.
    with_fields = read(table.file, scan) if table.target.allows_blanks and len(first) == SAMPLE_ROWS else first
    header = list(dict.fromkeys(name for _, record in with_fields for name in record))
    rows = ((line, [as_cell(record.get(name)) for name in header]) for line, record in itertools.chain(first, records))
    return Rows(header, list(itertools.islice(rows, SAMPLE_ROWS)), rows)


def read_lines(path: Path, scan: Scan) -> Iterator[str]:
    """Yield the lines of a UTF-8 file, and have the index rebuilt if it changes."""
    scan.watch(path)
    try:
        with open(path, encoding="utf-8-sig") as file:
            yield from file
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _read_text(table: Table, scan: Scan, is_path: IsPath) -> tuple[list[str], Iterator[Row], str]:
    """Return the header, the rows and the separator. The first line that names an image is the first row."""
    path, lines = table.file, enumerate(read_lines(table.file, scan), 1)
    joined = _join_quoted_lines(lines) if table.joins_lines else lines
    top = list(itertools.islice(filter(_has_content, joined), _MOST_HEADER_LINES))
    if not top:
        return [], iter(()), ""
    for start, (_, line) in enumerate(top):
        if separator := _find_separator(line, is_path, path):
            above, first_rows = top[:start], top[start:]
            break
    else:
        raise NoLabels(
            f"{path} has no line with an image's path, such as `cats/1.jpg,cat`. If it has ids without an extension, "
            "name their folder in DATA.TABLE.IMAGES."
        )
    cells = _split(line, separator, path)
    if separator not in _DELIMITERS:
        lists_tags = table.target.lists_labels and not above and is_path(line.split()[0])
        starts_with_id = len(cells) > 1 and is_path(cells[0]) and not is_image(cells[0])
        if lists_tags or (starts_with_id and _labels_have_spaces(first_rows)):
            separator = _FIRST_SPACE
    header = _split(above[-1][1], separator, path) if above else []
    if len(header) == 1 < len(cells):  # That line is a title for the whole table.
        header = []
    _refuse_lost_rows(above, len(header), first_rows[0][0], separator, path)
    return header, _split_rows(itertools.chain(first_rows, filter(_has_content, lines)), separator, path), separator


def _has_content(line: Line) -> bool:
    return bool(line[1].strip(' \t\n,;|"')) and not line[1].startswith("# ")


def _join_quoted_lines(lines: Iterator[Line]) -> Iterator[Line]:
    for number, line in lines:
        more = itertools.islice(lines, _MOST_HEADER_LINES)
        while line.count('"') % 2 and _OPEN_QUOTE.search(line) and (following := next(more, None)):
            line += following[1]
        yield number, line


def _find_separator(line: str, is_path: IsPath, path: Path) -> str | None:
    """Return the first way to split the line that makes one of its cells an image's path."""
    separators, words = [*_DELIMITERS, _LAST_SPACE, SPACES], line.split()
    if len(words) > 2 and is_image(words[0]):
        separators.remove(_LAST_SPACE)  # The path does not reach that far.
    for separator in separators:
        cells = _split(line, separator, path)
        if len(cells) > 1 and any(map(is_path, cells)):
            return separator
    is_one_cell = not any(delimiter in line for delimiter in _DELIMITERS)
    return _NOWHERE if is_one_cell and is_path(_split(line, _NOWHERE, path)[0]) else None


def _labels_have_spaces(lines: list[Line]) -> bool:
    """Tell `0034309 Boeing 707` from columns, which would be as many on each line, and numbers or all different."""
    labels = {tuple(line.split()[1:]) for _, line in lines}
    has_words = not all(is_number(word) for label in labels for word in label)
    return len(set(map(len, labels))) > 1 or (has_words and len(labels) < len(lines))


def _refuse_lost_rows(above: list[Line], header_width: int, first_row: int, separator: str, path: Path) -> None:
    """Refuse a row whose image is missing among the lines above the first row, where it would pass for a header."""
    for number, line in above:
        cells = _split(line, separator, path)
        is_second_header = number != above[-1][0] and len(cells) == header_width > 1 and all(cells)
        names_a_file = any(is_image(word) or is_unreadable_image(word) for word in re.split(r'[\s,;|"]', line))
        if is_second_header or names_a_file:
            raise DataError(
                f"{path}: line {first_row} is the first with an image that can be found, but line {number} or the one "
                f"after it seems to be a row too: {line.strip()!r}. Correct or remove it."
            )


def _split_rows(lines: Iterator[Line], separator: str, path: Path) -> Iterator[Row]:
    for number, line in lines:
        if '"' in line and separator in _DELIMITERS:
            # A quoted cell may run over several lines, of which the reader takes as many as it needs.
            yield number, _parse_csv(itertools.chain([line], (more for _, more in lines)), separator, path)
        else:
            yield number, _split(line, separator, path)


def _split(line: str, separator: str, path: Path) -> list[str]:
    if separator == _NOWHERE:
        return [line.strip().strip('"')]
    if separator == _FIRST_SPACE:
        return line.strip().split(None, 1)
    if '"' in line:
        line = re.sub(r" *\n[ \n]*", " ", line.strip("\n"))  # A title has a space for each of its line breaks.
        return _parse_csv([line], separator if separator in _DELIMITERS else " ", path)
    if separator in _DELIMITERS:
        return list(map(str.strip, line.split(separator)))
    return line.strip().rsplit(None, 1 if separator == _LAST_SPACE else -1)


def _parse_csv(lines: Iterable[str], delimiter: str, path: Path) -> list[str]:
    try:
        cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error as error:
        raise DataError(f"{path} is not a table of paths and labels: {error}.") from None
    if cells and cells[-1].count("\n") > 1 and cells[-1].endswith("\n"):
        raise DataError(f"{path}: the quote before {cells[-1][:40]!r} is never closed.")
    return list(map(str.strip, cells))


def as_cell(value: Any) -> Any:
    """Convert a JSON value to a text, or a JSON list to a list of texts."""
    if isinstance(value, list):
        return [str(as_cell(item)) for item in value]
    return "" if value is None else str(value).strip()


def parse_json(text: str, where: str) -> Any:
    """Parse JSON, or raise a `DataError` that begins with `where`."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is not valid JSON: {error}.") from None


def _read_json_lines(path: Path, scan: Scan) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(read_lines(path, scan), 1):
        if line.strip():
            record = parse_json(line, f"{path}, line {number}")
            if not isinstance(record, dict):
                raise DataError(f"{path}, line {number}: expected a JSON object.")
            yield number, record


def _read_json(path: Path, scan: Scan) -> Iterator[tuple[int, dict[str, Any]]]:
    """Read COCO's layout, a list of objects, or an object of paths and labels. Entries count as lines."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise DataError(f"{path} is larger than {MAX_JSON_BYTES:,} bytes, JSON's limit. Convert it to JSON Lines.")
    contents = parse_json("".join(read_lines(path, scan)), str(path))
    if isinstance(contents, dict) and {"images", "annotations"} <= contents.keys():
        contents = _coco_records(contents, path)
    elif isinstance(contents, dict) and all(map(is_image, contents)):
        contents = [{"path": name, "label": label} for name, label in contents.items()]
    if not isinstance(contents, list) or not all(isinstance(record, dict) for record in contents):
        raise NoLabels(f"{path} is neither in COCO's layout, nor a list of objects, nor an object of paths and labels.")
    return enumerate(contents, 1)


def _coco_records(contents: dict[str, Any], path: Path) -> list[dict[str, Any]]:
    try:
        categories = contents.get("categories") or ()
        # iNaturalist's folder names begin with the class's number, which keeps its official order.
        names = {entry["id"]: str(entry.get("image_dir_name") or entry["name"]) for entry in categories}
        if len(set(names.values())) < len(names):
            names = {number: f"{number} {name}" for number, name in names.items()}
        labels: dict[Any, set[str]] = {image["id"]: set() for image in contents["images"]}
        for annotation in contents["annotations"]:
            category = annotation["category_id"]
            labels[annotation["image_id"]].add(names[category] if names else str(category))
        return [{"path": image["file_name"], "label": sorted(labels[image["id"]])} for image in contents["images"]]
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is not in COCO's layout: it lacks the field or id {error}.") from None
