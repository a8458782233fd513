"""Groups of images, such as one patient's, that must stay on one side of a holdout."""

import hashlib
import re
from collections.abc import Sequence
from functools import lru_cache

from ..entries import name_bytes
from ..labels import clean_label

NO_GROUP = 0  # Such an image is a group by itself.
# The larger groups come first: keeping a patient whole also keeps each lesion whole.
_KINDS = ("patient", "subject", "subj", "pid", "participant", "person", "individual", "identity", "donor", "animal",
          "plant", "user", "speaker", "location", "case", "study", "visit", "exam", "scan", "session", "lesion",
          "specimen", "slide", "video", "clip", "series", "sequence", "seq", "scene", "track", "group")  # fmt: skip
_SUFFIXES = "id|uid|uuid|idx|index|no|nr|nbr|num|number|name|code|key|hash|file"
_TITLE = re.compile(rf"(?:id|anon|anonymous|source|original)?({'|'.join(_KINDS)})s?(instance)?({_SUFFIXES})?")


def is_group_title(title: str) -> bool:
    return _kind(title) is not None


def likeliest_group(titles: Sequence[str], columns: Sequence[int]) -> int | None:
    ranked = [
        (_KINDS.index(kind), column) for column in columns if (kind := _kind("".join(titles[column : column + 1])))
    ]
    return min(ranked)[1] if ranked else None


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
