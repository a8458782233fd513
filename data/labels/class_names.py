"""Class lists: making one from a split, matching a split to one, ImageNet's, and checks on the names."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from vitkiln.data.sources.entries import WNID, Doubt, NoLabels, canonical, is_number, some_of
from vitkiln.data.sources.source import Source
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log

MAX_CLASS_NUMBER = 1_000_000
# The smallest release of ImageNet-21k has 10,450 classes. A set with fewer is taken for a subset of the full one.
SMALLEST_21K_RELEASE = 10_000
_MAYBE_MISSING = ("NA", "na", "N.A.", "n.a.", "None", "NaT", "\\N", "?", "??", "-", "--", "\N{EN DASH}", "\N{EM DASH}")


@cache
def _imagenet(subset: str) -> Any:
    from timm.data import ImageNetInfo  # Imported late, so that spawned workers need not load timm.

    return ImageNetInfo(subset)


@cache
def imagenet_wnids(subset: str = "imagenet-1k") -> tuple[str, ...]:
    """Return the WordNet ids of a release of ImageNet, in their standard order."""
    return tuple(_imagenet(subset).label_names())


def all_in_imagenet(names: Sequence[str], subset: str = "imagenet-1k") -> bool:
    """Return whether all the names are WordNet ids in a release of ImageNet."""
    return all(map(WNID.fullmatch, names)) and set(names) <= set(imagenet_wnids(subset))


def readable(class_name: str) -> str:
    """Return ImageNet's first name for a wnid, such as "tench". Any other name stays as it is."""
    if WNID.fullmatch(class_name):
        with suppress(KeyError):
            return str(_imagenet("imagenet-21k-goog").label_name_to_description(class_name)).split(",")[0]
    return class_name


def from_label_texts(texts: Sequence[str]) -> list[str]:
    """Return the class list for Hugging Face's label names, in which "tench, Tinca tinca" stands for a wnid.

    A list that is not ImageNet's stays as it is, except that all names get their number if some repeat.
    """
    names = list(texts)
    # Plain words such as "goldfish" may well be a user's own classes, whose folders are named so.
    if len(texts) >= 1000 or any("," in text for text in texts):
        wnids = _as_wnids(texts)
        if sum(bool(WNID.fullmatch(name)) for name in wnids) >= 0.9 * len(texts):
            names = wnids
    if len(set(names)) < len(names):
        return [f"{label} {name}" for label, name in enumerate(names)]
    return names


def _as_wnids(texts: Sequence[str]) -> list[str]:
    """Match a text at its standard place there, since ImageNet has two cranes. Any other must be unambiguous."""

    def plain(text: str) -> str:
        return text.replace("_", " ").strip().lower()

    info = _imagenet("imagenet-1k" if len(texts) <= 1001 else "imagenet-21k-goog")
    standard, descriptions = info.label_names(), list(map(plain, info.label_descriptions()))
    counts = Counter(descriptions)
    by_text = {text: wnid for text, wnid in zip(descriptions, standard, strict=True) if counts[text] == 1}
    names = []
    for place, text in enumerate(texts, -1 if len(texts) == 1001 else 0):  # TensorFlow's lists begin with a background.
        if 0 <= place < len(standard) and plain(text).split(",")[0] == descriptions[place].split(",")[0]:
            names.append(standard[place])
        else:
            names.append(by_text.get(plain(text), text))
    return names


def class_list(source: Source, dataset: str, compact: bool = False) -> list[str]:
    """Return ImageNet's standard list where `dataset` asks for it and the classes allow it, or else the source's own.

    A numbered class keeps its number as its index, unless the list is to be `compact`.
    """
    found, numbers = source.classes, source.index.numbers
    if source.declared_classes and dataset != "folder":
        return source.declared_classes
    if dataset == "imagenet" and (all_in_imagenet(found) or found == [str(number) for number in range(1000)]):
        return list(imagenet_wnids())
    if dataset == "imagenet22k" and len(found) < SMALLEST_21K_RELEASE and all_in_imagenet(found, "imagenet-22k"):
        return list(imagenet_wnids("imagenet-22k"))
    if numbers is None or compact:
        return list(found)
    last, advice = max(numbers), f"For a head of {len(numbers)}, add --opts DATA.COMPACT_LABELS true"
    if last >= MAX_CLASS_NUMBER:
        raise DataError(f"{source.origin} has the class {last}. Number them below {MAX_CLASS_NUMBER:,}. {advice}")
    if last > 2 * len(numbers):
        log.warning(f"{source.origin} has {len(found)} classes, but their numbers make a head of {last + 1}. {advice}")
    name_of = dict(zip(numbers, found, strict=True))
    return [name_of.get(number, str(number)) for number in range(last + 1)]


def labels_in(classes: Sequence[str], source: Source, train: Source | None = None) -> list[int]:
    """Return the index in `classes` of each class of `source`. They are matched by name or, failing that, by number."""
    names, numbers = _names_and_numbers(classes, source, train)
    if _are_indices(classes, names, numbers):
        log.info("%s labels by number: taking 0 to be %s, and so on in the class list.", source.origin, classes[0])
        return numbers
    label_of = {name: label for label, name in enumerate(classes)}
    if unknown := [name for name in names if name not in label_of]:
        raise (NoLabels if len(unknown) == len(names) else DataError)(
            f"{source.origin} has {len(unknown)} classes that training lacks: {some_of(unknown)}. "
            f"The model's classes begin with {', '.join(classes[:3])}. Rename or remove the others."
        )
    labels = [label_of[name] for name in names]
    if numbers and labels != numbers:
        log.warning(f"{source.origin} numbers its classes in another order than the class list. Matching them by name.")
    return labels


def check_numbered_classes(classes: Sequence[str], source: Source, train: Source | None) -> Iterator[Doubt]:
    """Yield a doubt if classes would be matched by their numbers. Only ImageNet's numbers are agreed on."""
    is_imagenet = len(classes) >= 1000 and WNID.fullmatch(classes[-1])
    if not is_imagenet and _are_indices(classes, *_names_and_numbers(classes, source, train)):
        order = some_of([f"{number} as {name}" for number, name in enumerate(classes)])
        yield Doubt(
            "numbered_classes",
            f"{source.origin} labels by number, but the classes have names. It would take {order}. If that is not "
            "certain, label the images with the names.",
        )


def _names_and_numbers(classes: Sequence[str], source: Source, train: Source | None) -> tuple[list[str], list[int]]:
    """Return the source's classes as `classes` would name them and, if they may be indices into it, their numbers."""
    names, numbers = source.classes, list(source.index.numbers or ())
    if numbers and train and train.index.numbers:
        names = _names_in_training(source, train)
    if all(map(is_number, names)) and all(map(is_number, classes)):
        # The numbers are the classes' names, and not indices into the list. 001 and 1 are the same class.
        known, spelling = set(classes), {int(name): name for name in classes}
        return [name if name in known else spelling.get(int(name), name) for name in names], []
    if all(map(is_number, names)) and not any(map(is_number, classes)) and not numbers:
        # Folders named 0, 1, 2 and so on, for a model whose classes have names, as in ImageNet-V2.
        return names, [int(name) for name in names]
    return names, numbers


def _are_indices(classes: Sequence[str], names: list[str], numbers: list[int]) -> bool:
    return bool(numbers) and set(classes).isdisjoint(names) and max(numbers) < len(classes)


def _names_in_training(val: Source, train: Source) -> list[str]:
    """Return the names that validation's class numbers have in training, which labels by number too."""
    assert val.index.numbers and train.index.numbers
    name_of = dict(zip(train.index.numbers, train.classes, strict=True))
    names = [name_of.get(number, str(number)) for number in val.index.numbers]
    # If validation's paths name its classes too, the two must agree.
    train_names = set(train.classes)
    if any((name in train_names and not is_number(name)) or WNID.fullmatch(name) for name in val.classes):
        for in_val, in_train, number in zip(val.classes, names, val.index.numbers, strict=True):
            if in_val != in_train and not is_number(in_train):
                raise DataError(
                    f"Class {number} is {in_train} in {train.origin} but {in_val} in {val.origin}. Correct one."
                )
    return names


def plain_spelling(name: str) -> str:
    """Return a name without letter case, punctuation, spaces and full-width letters, for comparing names.

    A mark between digits stays. So do accents and vowel signs, and a closing + or -, as in `HER2+` and `HER2-`.
    """
    plain = unicodedata.normalize("NFKC", name).casefold().strip()
    stem = plain.rstrip("+-#")
    # To a regular expression, accents and vowel signs are no letters. So they are spelt out as some.
    marked = "".join(f"x{ord(each)}x" if unicodedata.category(each).startswith("M") else each for each in stem)
    words = re.sub(r"(?<!\d)[\W_]+(?!\d)|(?<=\d)[\W_]+(?![\W_]*\d)|(?<=[^\W\d])[\W_]+", "", marked)
    return words + plain[len(stem) :] or plain


def class_named(name: str, classes: Sequence[str]) -> int:
    """Return the index of the class that a user has typed, in any letter case, or raise a ValueError."""
    if name in classes:
        return classes.index(name)

    def spelling(text: str) -> str:
        return str(int(text)) if is_number(text) else canonical(text).casefold()  # A spreadsheet makes 7 of 007.

    found = [
        label for label, each in enumerate(classes) if spelling(name) in (spelling(each), spelling(readable(each)))
    ]
    if len(found) != 1:
        raise ValueError(f"{name!r:.80} is not one of the classes, which are {some_of(classes, 10)}")
    return found[0]


def check_spellings(labels: Sequence[str], source: Source) -> Iterator[Doubt]:
    """Yield a doubt for labels that may be slips for one another, or stand for a missing one."""
    spellings = defaultdict(list)
    for name in labels:
        spellings[plain_spelling(name)].append(name)
    if alike := [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]:
        yield Doubt(
            "similar_labels",
            f"{source.origin} has labels that differ only in letter case, punctuation or the form of their letters: "
            f"{some_of(alike)}. Each would be a class of its own. Give them one spelling.",
        )
    if not has_typed_labels(source):
        return
    if labels and all(re.match(r"\d{4}-\d\d-\d\d", name) for name in labels):
        yield Doubt("odd_labels", f"The labels in {source.origin} are dates. Set DATA.TABLE.LABEL_COLUMN.")
    words = [name for name in labels if not is_number(name)]
    are_numbers = len(labels) - len(words) >= max(2, len(words))
    odd = words if are_numbers else [name for name in words if name in _MAYBE_MISSING]
    if odd:
        yield Doubt(
            "odd_labels",
            f"The labels in {source.origin} {'are numbers, except for' if are_numbers else 'include'} {some_of(odd)}. "
            "Each would be a class. If it marks a missing label, correct or remove those rows.",
        )


def has_typed_labels(source: Source) -> bool:
    """Return whether each image's label was written out. A folder's name is typed once, and has fewer slips."""
    return source.schema.get("layout") in ("list", "webdataset")
