"""What the value for a class means: a flag, a count of votes or a probability. That is decided for all rows at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from ..sources.entries import UNSURE
from .cells import Scores, is_blank

_WORDS = dict.fromkeys(("true", "yes", "y", "t", "x", "\u2713"), 1.0) | dict.fromkeys(("false", "no", "n", "f"), 0.0)
FLAGS, SIGNS, VOTES = "1 and 0", "1 and -1", "votes"


@lru_cache(maxsize=4096)
def parse_score(text: str) -> float | None:
    """NaN for a blank, and None for anything that is no flag or number."""
    if is_blank(text):
        return math.nan
    try:
        value = _WORDS[text.lower()] if text.lower() in _WORDS else float(text.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) and "_" not in text else None


def form_of(rows: Sequence[tuple[Scores, int]], earlier: str | None = None) -> str:
    """From each distinct row and its count. A few odd values make no form of their own: they are mistakes."""
    values = {text: parse_score(text) for scores, _ in rows for text in scores.values}
    larger = {text for text, value in values.items() if value and value > 0 and value != 1}
    with_larger = sum(count for scores, count in rows if not larger.isdisjoint(scores.values))
    if (with_larger > 1 and 4 * with_larger >= sum(count for _, count in rows)) or (earlier == VOTES and larger):
        return VOTES
    others = {text for text, value in values.items() if value is not None and abs(value) != 1}
    with_others = sum(count for scores, count in rows if not others.isdisjoint(scores.values))
    # A small split of data that has 1, 0 and -1 may well lack the 0.
    return SIGNS if -1 in values.values() and not with_others and earlier != "1, 0 and -1" else FLAGS


@dataclass(frozen=True)
class FlagMeaning:
    """The keys `DATA.TABLE.UNCERTAIN` and `DATA.TABLE.MIN_SCORE`."""

    uncertain: str | None = None
    min_score: float | None = None

    def names_in(self, scores: Scores, form: str, several: bool) -> list[str]:
        """The classes that an image has. One that is not to count begins with `UNSURE`. Raises a ValueError."""
        if scores.are_listed:
            return [name for pair in zip(scores.names, scores.values, strict=True) for name in self.of_row(*pair)]
        values = [self._value(name, text) for name, text in zip(scores.names, scores.values, strict=True)]
        if form == VOTES and not several and self.min_score is None:
            return self._with_most_votes(scores.names, values)
        chosen = (self._marked(name, value, form, several) for name, value in zip(scores.names, values, strict=True))
        return [name for name in chosen if name is not None]

    def of_row(self, label: str, score: str) -> list[str]:
        """For a table that has a row for each label that was checked, with the result in another column."""
        value = self._value("its score", score)
        is_plain = self.min_score is None and not (value == -1 and self.uncertain)
        marked = (label if value > 0 else None) if is_plain else self._marked(label, value, FLAGS, several=True)
        return [] if marked is None else [marked]

    def as_class(self, flag: str) -> list[str]:
        """For a single column of flags. Empty if the image is to be ignored."""
        marked = self._marked("its label", self._value("its label", flag), FLAGS, several=True)
        return ["0"] if marked is None else [] if marked.startswith(UNSURE) else ["1"]

    @staticmethod
    def _value(name: str, text: str) -> float:
        if (value := parse_score(text)) is None:
            raise ValueError(f"{text!r:.40} for {name} is neither a flag nor a number")
        return 0 if math.isnan(value) else value

    def _marked(self, name: str, value: float, form: str, several: bool) -> str | None:
        if value == -1 and self.uncertain:
            return {"positive": name, "ignore": UNSURE + name if several else None}.get(self.uncertain)
        if value == -1 and form != SIGNS:
            raise ValueError(
                f"-1 for {name} stands beside 0 or blanks, so it may mean unsure. Say how it counts: "
                "--opts DATA.TABLE.UNCERTAIN negative (or positive, or ignore)"
            )
        if self.min_score is not None:
            return name if value >= self.min_score else None
        if value not in (0, 1, -1):
            raise ValueError(
                f"{value:g} for {name} is neither 0 nor 1. For votes or probabilities, set DATA.TABLE.MIN_SCORE to the "
                "least that means yes. For numbers to predict, set DATA.REGRESSION"
            )
        return name if value == 1 else None

    @staticmethod
    def _with_most_votes(names: Sequence[str], values: list[float]) -> list[str]:
        if min(values) < 0 or not (all(value % 1 == 0 for value in values) or abs(sum(values) - 1) < 0.05):
            raise ValueError("its values are neither votes nor probabilities. To predict them, set DATA.REGRESSION")
        return [names[values.index(max(values))]] if max(values) else []
