"""Which columns of a table hold the path, the split, the labels, the group and the score.

Each is the one that its key names, else the one in the run's saved schema, else the only candidate. With several
candidates the run stops, and the error has the option for each.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from vitkiln.data.sources.entries import (
    IMAGE_WORDS,
    SPLIT_WORDS,
    NoLabels,
    Scan,
    as_opts,
    is_image,
    is_number,
    words_of,
)
from vitkiln.data.sources.labels import MAY_BE_GROUPS, TICKS, is_blank, parse_score
from vitkiln.data.sources.tables.formats import IsPath, Rows
from vitkiln.data.sources.tables.images import DERIVED_WORDS, ImageFolders, as_path, without_server
from vitkiln.data.sources.tables.table import FOLDER, Table
from vitkiln.utils.errors import DataError, indented

PATH_WORDS = {*IMAGE_WORDS, "path", "file", "filename", "filepath"}
LABEL_TITLES = ("label", "class", "category", "target", "class_name", "class_id", "wnid", "labels", "tags", "cls",
                "category_id", "classid")  # fmt: skip
NEVER_LABELS = ("", "id", "index", "unnamed: 0", "text", "caption", "description", "url", "width", "height", "fold",
                "notes", "note", "comment", "comments", "remarks")  # fmt: skip
_SPLIT_TITLES = ("split", "set", "subset", "partition", "data set", "dataset", "usage")
_SCORE_TITLES = ("confidence", "present", "presence", "is_present")
_SCORE_WORDS = {*_SCORE_TITLES, "conf", "score", "prob", "probability", "positive", "exists", "detected", "visible"}
# The larger groups come first: keeping a patient whole also keeps each lesion whole.
_GROUPS = ("patient", "subject", "subj", "pid", "participant", "person", "individual", "identity", "donor", "animal",
           "plant", "user", "speaker", "location", "case", "study", "visit", "exam", "scan", "session", "lesion",
           "specimen", "slide", "video", "clip", "series", "sequence", "seq", "scene", "track", "group")  # fmt: skip
_CLEAR_GROUPS = ("patient", "subject", "subj", "pid", "participant", "donor", "lesion", "video")
_GROUP_TITLE = re.compile(
    rf"(?:id|anon|anonymous|source|original)?(?P<kind>{'|'.join(_GROUPS)})s?(?:instance)?"
    "(?P<suffix>id|uid|uuid|idx|index|no|nr|nbr|num|number|name|code|key|hash|file)?"
)


@dataclass(eq=False)
class Column:
    index: int
    title: str | None  # None if the table has no header.
    cells: list[Any]  # Those of the first rows.

    @property
    def name(self) -> str:
        """As a key would name it."""
        return self.title or str(self.index + 1)

    @property
    def lower(self) -> str:
        return (self.title or "").lower()

    @property
    def texts(self) -> list[str]:
        return list(map(str, self.cells))

    @property
    def is_row_number(self) -> bool:
        counted = [str(row + 1) for row in range(len(self.cells))]
        return self.title is None and self.index == 0 and len(counted) >= 10 and self.cells == counted


@dataclass
class Columns:
    width: int
    path: Column
    split: Column | str | None  # May be `FOLDER`.
    labels: list[Column]  # With no column, the label is the image's folder.
    group: Column | None
    score: Column | None
    blank_score: str = ""  # What a blank in the `score` column stands for, if that is clear.
    is_one_flag: bool = False  # The only label column holds flags, for which `UNCERTAIN` is set.


def choose_columns(table: Table, rows: Rows, is_path: IsPath, scan: Scan) -> Columns:
    """Give the columns their roles. The group, the score and any doubts about unused columns go into `scan`."""
    sample = [cells for _, cells in rows.sample]
    width = max(len(rows.header), len(sample[0]))
    if table.target.allows_blanks and not rows.header:  # The first image may have no labels.
        width = max(map(len, sample))
    columns = []
    for index in range(width):
        title = rows.header[index] if index < len(rows.header) else None
        columns.append(Column(index, title, [cells[index] if index < len(cells) else "" for cells in sample]))

    path = _path_column(table, columns, is_path)
    split = _split_column(table, columns, path)
    group = _optional_column(table, columns, "GROUP_COLUMN", table.group_column)
    score = _optional_column(table, columns, "SCORE_COLUMN", table.score_column)
    unused = [column for column in columns if column not in (path, split, group, score)]
    labels = _label_columns(table, columns, unused) if table.target.has_labels else []
    unused = [column for column in unused if column not in labels]

    if not table.group_column and (groups := group_columns([each.lower for each in unused], range(len(unused)))):
        group = unused[groups[0]]
        scan.schema[MAY_BE_GROUPS] = [unused[place].name for place in groups]
    if group:
        scan.schema["group column"] = group.name
    if not table.score_column and len(labels) == 1 and table.target.has_classes:
        score = next(filter(_holds_scores, unused), None)
        suspects = [] if score else [each for each in unused if _may_hold_scores(each, path, table.target.lists_labels)]
        _doubt_unused(table, "SCORE_COLUMN", "whether a row's label is present", suspects, scan)
    if not (split or table.split_column):
        _doubt_unused(table, "SPLIT_COLUMN", "which split a row is in", list(filter(_may_hold_splits, unused)), scan)

    chosen = Columns(width, path, split, labels, group, score)
    if score:
        scan.schema["score column"] = score.name
        scan.note(
            f"{table.file}: a row whose {score.name} is 0, or below DATA.TABLE.MIN_SCORE, says that its label is "
            "absent. If it does not, set DATA.TABLE.SCORE_COLUMN to none."
        )
        filled = {text.lower() for text in score.texts if text}
        chosen.blank_score = "1" if not filled else "0" if filled <= {*TICKS} else ""
    elif len(labels) == 1 and table.target.meaning.uncertain:
        chosen.is_one_flag = _are_flags(labels)
    return chosen


def _named(table: Table, columns: list[Column], key: str, name: str) -> Column:
    """Return the column that a key names by its title or, failing that, by its number from 1."""
    matches = _with_title(columns, name)
    if len(matches) == 1:
        return matches[0]
    if not matches and is_number(name) and 0 < int(name) <= len(columns):
        return columns[int(name) - 1]
    names = ", ".join(column.name for column in columns)
    raise DataError(f"DATA.TABLE.{key}: {table.file} has {len(matches)} columns {name}. Its columns: {names}.")


def _with_title(columns: list[Column], title: str) -> list[Column]:
    return [each for each in columns if each.title is not None and each.title.casefold() == title.strip().casefold()]


def _optional_column(table: Table, columns: list[Column], key: str, name: str) -> Column | None:
    """Return the column that a key names, which only training's table must have."""
    if name.lower() in ("", "none") or not (table.split == "train" or is_number(name) or _with_title(columns, name)):
        return None
    return _named(table, columns, key, name)


def _saved(table: Table, columns: list[Column], role: str) -> list[Column]:
    """Return the columns that the saved schema has for a role, if the table still has them all."""
    matches = [[column for column in columns if column.title == title] for title in table.saved_schema.get(role, [])]
    return [match[0] for match in matches] if all(len(match) == 1 for match in matches) else []


def _only(table: Table, key: str, problem: str, candidates: list[Column]) -> Column:
    if len(candidates) > 1 and table.is_checked:
        raise ambiguous(table, key, problem, candidates)
    return candidates[0]


def _prefer(columns: list[Column], test: Callable[[Column], Any]) -> list[Column]:
    return list(filter(test, columns)) or columns


def ambiguous(table: Table, key: str, problem: str, candidates: list[Column], *other_options: str) -> DataError:
    """Return the error for several columns that could have a role, with the option for each."""
    options = []
    for column in candidates[:20]:
        is_repeated = len(_with_title(candidates, column.name)) > 1
        option = as_opts(f"DATA.TABLE.{key}", column.index + 1 if is_repeated else column.name)
        options.append(f"{option}    (such as {column.cells[0]!r:.40})")
    options += other_options
    return DataError(f"{table.file} has several columns that {problem}. Choose one:{indented(options)}")


def _doubt_unused(table: Table, key: str, meaning: str, suspects: list[Column], scan: Scan) -> None:
    if suspects:
        options = indented(as_opts(f"DATA.TABLE.{key}", name) for name in (*(each.name for each in suspects), "none"))
        scan.doubt("", f"{table.file}: the column {suspects[0].name} may say {meaning}. Choose one:{options}")


def _path_column(table: Table, columns: list[Column], is_path: IsPath) -> Column:
    if table.path_column:
        return _named(table, columns, "PATH_COLUMN", table.path_column)
    if (saved := _saved(table, columns, "path column")) and is_path(saved[0].cells[0]):
        return saved[0]
    files = [column for column in columns if is_image(without_server(str(column.cells[0])))]
    ids = [column for column in columns if column not in files and is_path(column.cells[0])]
    # Among numbered images, a label is also the id of one. But labels have other titles, and repeat.
    ids = [column for column in ids if column.lower not in LABEL_TITLES] or ([] if files else ids)
    if files and len(files + ids) > 1:
        files = _leading_to_files(table, files, ids) or ([] if ids else files)
    if files:
        files = _prefer(files, lambda column: not words_of(column.title or "") & DERIVED_WORDS)
        # A name and a path are the same image. And without a header, the main image comes first.
        if len({PurePosixPath(as_path(column.texts[0])).name for column in files}) == 1 or files[0].title is None:
            return files[0]
        return _only(table, "PATH_COLUMN", "could name the images", files)
    if not ids:
        raise NoLabels(f"{table.file} has no column that names an image. Set DATA.TABLE.IMAGES to their folder.")
    ids = _prefer(ids, lambda column: len(set(column.texts)) == len(column.cells))
    ids = _prefer(ids, lambda column: words_of(column.title or "") & PATH_WORDS)
    if len(ids) > 1:
        raise ambiguous(table, "PATH_COLUMN", "could name the images", ids)
    return ids[0]


def _leading_to_files(table: Table, files: list[Column], ids: list[Column]) -> list[Column]:
    """Return the columns of file names that mostly lead to local files. Links may stand beside those files' ids."""
    folders, step = ImageFolders(table, Scan()), max(1, len(files[0].cells) // 8)
    paths = {column: list(map(without_server, column.texts[::step])) for column in files}
    for find in (folders.holds, folders.search):
        if local := [each for each in files if 2 * sum(bool(find(path)) for path in paths[each]) >= len(paths[each])]:
            # A link's file name may belong to another local image by chance, if those are numbered.
            stems = [PurePosixPath(path).stem for path in paths[local[0]]]
            if "://" in local[0].texts[0] and ids and all(column.texts[::step] != stems for column in ids):
                raise ambiguous(table, "PATH_COLUMN", "name different images", [*ids, local[0]])
            return local
    return []


def _split_column(table: Table, columns: list[Column], path: Column) -> Column | str | None:
    name = table.split_column
    if name.lower() == "none":
        return None
    if name.lower() == FOLDER and not _with_title(columns, FOLDER):
        return FOLDER
    is_required = table.split == "train" or table.split_values  # A split's own table needs no such column.
    if name and (is_required or is_number(name) or _with_title(columns, name)):
        return _named(table, columns, "SPLIT_COLUMN", name)
    candidates = [each for each in columns if each.lower not in LABEL_TITLES and each.name != table.label_column]
    candidates = [column for column in candidates if _holds_splits(column, len(columns))]
    if candidates := _saved(table, columns, "split column") or candidates:
        return _only(table, "SPLIT_COLUMN", "could give the split", candidates)
    return FOLDER if table.is_for_all_splits and all(map(split_in_path, path.texts)) else None


def _holds_splits(column: Column, width: int) -> bool:
    values = set(column.texts) - {""}
    if column.lower in _SPLIT_TITLES:
        return any(words_of(value) & SPLIT_WORDS for value in values)
    # The only column beside the paths is the label, even if the classes are "valid" and "test".
    return width > 2 and bool(values) and all(value.lower() in SPLIT_WORDS for value in values)


def _may_hold_splits(column: Column) -> bool:
    cells = [text.lower() for text in column.texts]
    return len(set(cells)) > 1 and 2 * sum(cell in SPLIT_WORDS for cell in cells) > len(cells)


def split_in_path(path: str) -> str:
    """Return the first of a path's folders that is named for a split, or ""."""
    return next((part for part in as_path(path).lower().split("/")[:-1] if part in SPLIT_WORDS), "")


def _label_columns(table: Table, columns: list[Column], unused: list[Column]) -> list[Column]:
    given = table.label_column
    if not given:
        return _saved(table, columns, "label columns") or table.target.find_columns(table, unused)
    if _with_title(columns, given):
        return [_named(table, columns, "LABEL_COLUMN", given)]
    if given.lower() == FOLDER:
        return []
    return [_named(table, columns, "LABEL_COLUMN", name) for name in given.split(",")]


def find_class_columns(table: Table, columns: list[Column]) -> list[Column]:
    """Return the one column of classes or tags among the unused `columns`, or several that are one-hot."""
    # This comes before any title is read, because a class may have any name, even "target" or "note".
    flags = [column for column in columns if column.lower not in ("", "id", "index")]
    if len(flags) > 1 and _are_flags(flags):
        rows = zip(*(column.texts for column in flags), strict=True)
        if len(flags) > 2 or all(list(map(parse_score, row)).count(1) == 1 for row in rows):
            return flags

    if titled := [column for title in LABEL_TITLES for column in columns if column.lower == title]:
        titled = _prefer(titled, lambda column: column.lower == "label")
        return [_only(table, "LABEL_COLUMN", "could be the label", titled)]

    candidates = list(filter(_may_hold_labels, columns))
    if not candidates or table.overrides_folders:
        option = as_opts("DATA.TABLE.LABEL_COLUMN", FOLDER)
        raise NoLabels(f"{table.file} has no label column. If each image's folder is its class, add {option}")
    if len(candidates) == 1 or _are_flags(candidates):
        return candidates
    votes = []
    if all(re.fullmatch(r"[\d.]*", text) for column in candidates for text in column.texts):
        names = ",".join(column.name for column in candidates)
        votes.append(f"{as_opts('DATA.TABLE.LABEL_COLUMN', names)}    (votes for each class)")
    problem = "could be the label (if a label has spaces, put a tab before it; for numbers, set DATA.REGRESSION)"
    raise ambiguous(table, "LABEL_COLUMN", problem, candidates, *votes)


def _may_hold_labels(column: Column) -> bool:
    if column.title is None:
        return any(column.cells) and not column.is_row_number
    return column.lower not in NEVER_LABELS and not is_image(column.texts[0])


def is_flag(cell: str) -> bool:
    """Return whether a cell says yes or no, is -1, or is blank."""
    return parse_score(cell) in (0, 1, -1) or is_blank(cell)


def _are_flags(columns: list[Column]) -> bool:
    # A mistyped cell must be refused by its line, and not change which columns are read.
    rows = len(columns[0].cells)
    most_mistyped = 1 + rows // 50 if rows > 4 else 0
    are_flags = all(sum(map(is_flag, column.texts)) >= rows - most_mistyped for column in columns)
    return are_flags and any(any(column.cells) for column in columns)


def _holds_scores(column: Column) -> bool:
    """Recognise Open Images' confidence and the like. As with flags, some cells may be mistyped."""
    scores = sum(parse_score(text) is not None for text in column.texts)
    return column.lower in _SCORE_TITLES and 2 * scores > len(column.cells)


def _may_hold_scores(column: Column, path: Column, multi_label: bool) -> bool:
    """Return whether it has flags that differ between an image's rows, or is titled as a score and may say no."""
    differs = multi_label and len(set(zip(path.texts, column.texts, strict=True))) > len(set(path.texts))
    words = words_of(column.title or "")
    if words & _SCORE_WORDS and words <= {*_SCORE_WORDS, "is", "label"}:
        return differs or 0 in map(parse_score, column.texts)
    return differs and all(map(is_flag, column.texts))


def group_columns(header: Sequence[str], indices: Sequence[int]) -> list[int]:
    """Return the `indices` of the titles that suggest groups, such as patients. The largest kind comes first."""
    kinds = {index: _GROUPS.index(match["kind"]) for index in indices if (match := _match_group(header[index]))}
    return sorted(kinds, key=kinds.__getitem__)


def is_group_title(title: str) -> bool:
    return _match_group(title) is not None


def plainly_holds_groups(title: str) -> bool:
    """Return True for `patient` or `location_id`. A `location` or `plant` may as well say what an image shows."""
    match = _match_group(title)
    return match is not None and (match["kind"] in _CLEAR_GROUPS or match["suffix"] not in (None, "name"))


def _match_group(title: str) -> re.Match[str] | None:
    return _GROUP_TITLE.fullmatch(re.sub("[^a-z]", "", title.lower()))
