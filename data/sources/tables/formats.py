"""A table's titles and rows, from CSV, TSV, text, JSON Lines or JSON."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vitkiln.data.sources.entries import NoLabels, Scan, is_image, is_number, is_unreadable_image
from vitkiln.data.sources.tables.table import TEXT_SUFFIXES
from vitkiln.utils.errors import DataError

MAX_JSON_BYTES = 1 << 29  # JSON is read whole, which takes several times its size in memory.
HEAD_ROWS = 1000  # The columns are chosen from this many rows.
_MOST_TITLE_LINES = 20
SPACES = "spaces"  # As a separator: any run of white space. A single " " separates only the last cell.
_FIRST_SPACE = "first space"  # Between an id and a label that may have spaces.

_OPEN_CELL = re.compile(r'(^|[\t;,|]) *"([^"]|"")*$')

Row = tuple[int, list[Any]]  # Its line number and cells. From JSON, a cell may be a list of texts.


class Rows(NamedTuple):
    titles: list[str]  # Empty if the file has none.
    head: list[Row]
    rest: Iterator[Row]
    separator: str = ""  # Of a text file.


def read_lines(path: Path, scan: Scan) -> Iterator[str]:
    scan.watch(path)
    try:
        with open(path, encoding="utf-8-sig") as file:
            yield from file
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_table(
    path: Path,
    scan: Scan,
    is_path: Callable[[str], bool],
    lists_labels: bool = False,
    has_blanks: bool = False,
    joins_lines: bool = True,
) -> Rows:
    """In a text file, the first line with a cell that `is_path` settles the separator."""
    if path.suffix.lower() in TEXT_SUFFIXES:
        titles, rows, separator = _read_text(path, scan, is_path, lists_labels, joins_lines)
    else:
        separator = ""
        read = _json_records if path.suffix.lower() == ".json" else _json_lines
        records = read(path, scan)
        first = list(itertools.islice(records, HEAD_ROWS))
        # Where a label may be blank, its field may be missing from all of the first records.
        named = read(path, scan) if has_blanks and len(first) == HEAD_ROWS else first
        titles = list(dict.fromkeys(name for _, record in named for name in record))
        rows = (
            (number, [as_cell(record.get(title)) for title in titles])
            for number, record in itertools.chain(first, records)
        )
    return Rows(titles, list(itertools.islice(rows, HEAD_ROWS)), rows, separator)


def as_cell(value: Any) -> Any:
    if isinstance(value, list):
        return [str(as_cell(item)) for item in value]
    return "" if value is None else str(value).strip()


def _read_text(
    path: Path, scan: Scan, is_path: Callable[[str], bool], lists_labels: bool, joins_lines: bool
) -> tuple[list[str], Iterator[Row], str]:
    numbered = enumerate(read_lines(path, scan), 1)
    lines = filter(_has_content, numbered)
    first = filter(_has_content, _with_quotes_closed(numbered)) if joins_lines else lines
    head = list(itertools.islice(first, _MOST_TITLE_LINES))
    if not head:
        return [], iter(()), ""
    for skip, (number, line) in enumerate(head):
        separators = [*"\t;,| ", SPACES, "\n"]
        if len(words := line.split()) > 2 and is_image(words[0]):
            separators.remove(" ")  # The path does not reach to the last space.
        for separator in separators:
            cells = _split(line, separator, path)
            if (len(cells) > 1 or separator == "\n") and any(map(is_path, cells)):
                if separator == "\n" and re.search(r"[\t;,|]", line):
                    continue
                starts_with_id = separator in (" ", SPACES) and is_path(cells[0]) and not is_image(cells[0])
                lists_tags = lists_labels and separator in (" ", SPACES, "\n") and not skip and is_path(words[0])
                if lists_tags or (starts_with_id and _labels_have_spaces([text.split() for _, text in head[skip:]])):
                    separator = _FIRST_SPACE
                titles = _split(head[skip - 1][1], separator, path) if skip else []
                _refuse_lost_rows(head[:skip], len(titles) > 1 or len(cells) == 1, number, separator, path)
                rows = _rows(itertools.chain(head[skip:], lines), separator, path)
                return titles if len(titles) > 1 or len(cells) == 1 else [], rows, separator
    raise NoLabels(
        f"{path} has no line with an image's path, such as `cats/1.jpg,cat`. If it has ids without an extension, "
        "name their folder in DATA.TABLE.IMAGES."
    )


def _has_content(row: tuple[int, str]) -> bool:
    return bool(row[1].strip(' \t\n,;|"')) and row[1][:2] != "# "


def _with_quotes_closed(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Join the lines of a quoted cell that has line breaks in it."""
    for number, line in lines:
        more = itertools.islice(lines, _MOST_TITLE_LINES)
        while line.count('"') % 2 and _OPEN_CELL.search(line) and (following := next(more, None)):
            line += following[1]
        yield number, line


def _labels_have_spaces(rows: list[list[str]]) -> bool:
    """As in `0034309 Boeing 707`. Columns would be as many on each line, and numbers or all different."""
    rests = {tuple(words[1:]) for words in rows}
    has_words = not all(is_number(word) for rest in rests for word in rest)
    return len(set(map(len, rests))) > 1 or (has_words and len(rests) < len(rows))


def _refuse_lost_rows(above: list[tuple[int, str]], has_titles: bool, first: int, separator: str, path: Path) -> None:
    """Lines above the first row are taken for titles. A row whose image is missing must not pass as one."""
    for place, (number, line) in enumerate(above, 1):
        cells = _split(line, separator, path)
        is_like_titles = len(cells) > 1 and has_titles and place < len(above) and all(cells)
        if any(is_image(word) or is_unreadable_image(word) for word in re.split(r'[\s,;|"]', line)) or (
            is_like_titles and len(cells) == len(_split(above[-1][1], separator, path))
        ):
            raise DataError(
                f"{path}: line {first} is the first with an image that can be found, but line {number} or the one "
                f"after it seems to be a row too: {line.strip()!r}. Correct or remove it."
            )


def _rows(lines: Iterator[tuple[int, str]], separator: str, path: Path) -> Iterator[Row]:
    is_csv = separator in "\t;,|"
    for number, line in lines:
        if is_csv and '"' not in line:
            yield number, [*map(str.strip, line.split(separator))]
        elif is_csv:
            # A quoted cell may run over several lines, of which the reader takes as many as it needs.
            yield number, _parse(itertools.chain([line], (more for _, more in lines)), separator, path)
        else:
            yield number, _split(line, separator, path)


def _split(line: str, separator: str, path: Path) -> list[str]:
    if separator == "\n":
        return [line.strip().strip('"')]
    if separator == _FIRST_SPACE:
        return line.strip().split(None, 1)
    if '"' in line:
        line = re.sub(r" *\n[ \n]*", " ", line.strip("\n"))  # A title has a space for each of its line breaks.
        return _parse([line], " " if separator == SPACES else separator, path, strict=False)
    if separator in (" ", SPACES):
        return line.strip().rsplit(None, 1 if separator == " " else -1)
    return list(map(str.strip, line.split(separator)))


def _parse(lines: Iterable[str], separator: str, path: Path, strict: bool = True) -> list[str]:
    try:
        cells = next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])
    except csv.Error as error:
        raise DataError(f"{path} is not a table of paths and labels: {error}.") from None
    if strict and cells and cells[-1].count("\n") > 1 and cells[-1].endswith("\n"):
        raise DataError(f"{path}: the quote before {cells[-1][:40]!r} is never closed.")
    return list(map(str.strip, cells))


def _json_lines(path: Path, scan: Scan) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(read_lines(path, scan), 1):
        if line.strip():
            record = parse_json(line, f"{path}, line {number}")
            if not isinstance(record, dict):
                raise DataError(f"{path}, line {number}: expected a JSON object.")
            yield number, record


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is not valid JSON: {error}.") from None


def _json_records(path: Path, scan: Scan) -> Iterator[tuple[int, dict[str, Any]]]:
    """From COCO's layout, a list of objects, or an object of paths and labels. Entries count as lines."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise DataError(
            f"{path} is larger than {MAX_JSON_BYTES:,} bytes, the limit for JSON. Convert it to JSON Lines."
        )
    contents = parse_json("".join(read_lines(path, scan)), str(path))
    if isinstance(contents, dict) and {"images", "annotations"} <= contents.keys():
        contents = _from_coco(contents, path)
    elif isinstance(contents, dict) and all(map(is_image, contents)):
        contents = [{"path": name, "label": label} for name, label in contents.items()]
    if not isinstance(contents, list) or not all(isinstance(record, dict) for record in contents):
        raise NoLabels(f"{path} is neither in COCO's layout, nor a list of objects, nor an object of paths and labels.")
    return enumerate(contents, 1)


def _from_coco(contents: dict[str, Any], path: Path) -> list[dict[str, Any]]:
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
