"""Groups of images, such as one patient's, that must stay on one side of a holdout."""

import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache

from vitkiln.data.sources.entries import name_bytes
from vitkiln.data.sources.labels import clean_label

NO_GROUP = 0  # Such an image is a group by itself.
MAY_BE_GROUPS = "possible group columns"  # In a split's `DetectedSchema`.
# The larger groups come first: keeping a patient whole also keeps each lesion whole.
_KINDS = ("patient", "subject", "subj", "pid", "participant", "person", "individual", "identity", "donor", "animal",
          "plant", "user", "speaker", "location", "case", "study", "visit", "exam", "scan", "session", "lesion",
          "specimen", "slide", "video", "clip", "series", "sequence", "seq", "scene", "track", "group")  # fmt: skip
_PLAIN_KINDS = ("patient", "subject", "subj", "pid", "participant", "donor", "lesion", "video")
_SUFFIXES = "id|uid|uuid|idx|index|no|nr|nbr|num|number|name|code|key|hash|file"
_TITLE = re.compile(rf"(?:id|anon|anonymous|source|original)?({'|'.join(_KINDS)})s?(instance)?({_SUFFIXES})?")


def is_group_title(title: str) -> bool:
    return _kind(title) is not None


def plainly_holds_groups(title: str) -> bool:
    """`patient` and `location_id` do. A `location` or `plant` may as well say what an image shows."""
    match = _TITLE.fullmatch(re.sub("[^a-z]", "", title.lower()))
    return bool(match and (match[1] in _PLAIN_KINDS or match[3] not in (None, "name")))


def group_columns(titles: Sequence[str], columns: Sequence[int]) -> list[int]:
    """Those whose titles suggest groups, the largest kind first."""
    kinds = {column: kind for column in columns if (kind := _kind("".join(titles[column : column + 1])))}
    return sorted(kinds, key=lambda column: _KINDS.index(kinds[column]))


def _kind(title: str) -> str | None:
    return match[1] if (match := _TITLE.fullmatch(re.sub("[^a-z]", "", title.lower()))) else None


@lru_cache(maxsize=1024)
def group_key(name: str) -> int:
    """The index keeps this hash in place of the name. 7, 07 and 7.0 are one group, as a spreadsheet would make them."""
    try:
        name = clean_label(name)
    except ValueError:
        return NO_GROUP
    if name in ("None", "NA", "?", "-"):
        return NO_GROUP
    spelling = name.lstrip("0") if name.isdecimal() else name.casefold()
    return int.from_bytes(hashlib.blake2b(name_bytes(spelling), digest_size=8).digest(), "little") >> 1 or 1
