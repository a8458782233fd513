"""How version 2 of the reading rules parsed labels. Runs and stores that began with it still need the same ones."""

from collections.abc import Iterable, Iterator

from ..sources.labels import ONE_HOT, ImageT, LabelFile, Place, Written
from .cells import TAG_SEPARATORS, split_cell
from .separators import choose_separators, given_separator


def read_lists(
    rows: Iterable[tuple[Place, ImageT, Written]], file: LabelFile
) -> Iterator[tuple[Place, ImageT, list[str]]]:
    """A row for each image. A single odd cell makes all vectors lists of classes."""
    images: dict[ImageT, tuple[Place, list[str | list[str]]]] = {}
    for place, image, written in rows:
        cell = flagged_titles(written, file, place) if isinstance(written, tuple) else written
        if cell not in (cells := images.setdefault(image, (place, []))[1]):
            cells.append(cell)
    texts = {cell for _, cells in images.values() for cell in cells if isinstance(cell, str)}
    separators = choose_separators(texts, any(len(cells) > 1 for _, cells in images.values()), file)

    def tags_in(cells: list[str | list[str]]) -> list[str]:
        return [tag for cell in cells for tag in (split_cell(cell, separators) if isinstance(cell, str) else cell)]

    are_vectors = _are_vectors(tags_in(cells) for _, cells in images.values())
    for image, (place, cells) in images.items():
        yield place, image, _flagged_places(tags_in(cells)) if are_vectors else tags_in(cells)


def tags_of_sample(written: Written, file: LabelFile, place: Place) -> tuple[str, ...]:
    """In shards, each label is judged alone and taken as it is written."""
    if isinstance(written, str):
        tags = list(filter(None, split_cell(written, given_separator(file) if file.tag_separator else TAG_SEPARATORS)))
    elif isinstance(written, tuple):
        tags = flagged_titles(written, file, place)
    else:
        is_vector = len(set(written)) < len(written) and ONE_HOT.keys() >= set(written)
        tags = _flagged_places(written) if is_vector else written
    return tuple(sorted(set(tags)))


def flagged_titles(cells: tuple[str, ...], file: LabelFile, place: Place) -> list[str]:
    if odd := [cell for cell in cells if cell not in ONE_HOT]:
        raise file.error(place, f"{odd[0]!r} in a one-hot column is neither 0 nor 1. Correct or remove it.")
    return [title for title, cell in zip(file.titles, cells, strict=True) if ONE_HOT[cell]]


def _flagged_places(flags: list[str]) -> list[str]:
    return [str(place) for place, flag in enumerate(flags) if ONE_HOT[flag]]


def _are_vectors(lists: Iterator[list[str]]) -> bool:
    lengths, repeats = set(), False
    for tags in lists:
        if not ONE_HOT.keys() >= set(tags):
            return False
        lengths.add(len(tags))
        repeats = repeats or len(set(tags)) < len(tags) or tags == ["1", "0"]
    return len(lengths) == 1 and repeats
