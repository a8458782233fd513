"""What the value for a class means: a flag, a count of votes or a probability. That is decided for all rows at once."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

from vitkiln.data.labels.cells import Scores, is_blank
from vitkiln.data.sources.entries import UNSURE, as_opts
from vitkiln.utils.errors import indented

_WORDS = dict.fromkeys(("true", "yes", "y", "t", "x", "\u2713"), 1.0) | dict.fromkeys(("false", "no", "n", "f"), 0.0)
FLAGS, SIGNS, VOTES = "1 and 0", "1 and -1", "votes"
_HOW_IT_COUNTS = "Say how it counts:" + indented(
    as_opts("DATA.TABLE.UNCERTAIN", meaning) for meaning in ("ignore", "negative", "positive")
)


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
        """The classes that an image has. One that is not to count begins with `UNSURE`. Raises a ValueError.

        Unless there may be `several`, `[UNSURE]` stands for an image that is to be left out.
        """
        if scores.are_listed:
            names = [name for pair in zip(scores.names, scores.values, strict=True) for name in self.of_row(*pair)]
        else:
            values = [self._value(name, text) for name, text in zip(scores.names, scores.values, strict=True)]
            if form == VOTES and not several and self.min_score is None:
                return self._with_most_votes(scores.names, [0 if math.isnan(value) else value for value in values])
            chosen = (self._marked(name, value, form) for name, value in zip(scores.names, values, strict=True))
            names = [name for name in chosen if name is not None]
        if several or not names:
            return names
        return [name for name in names if not name.startswith(UNSURE)] or [UNSURE]

    def of_row(self, label: str, score: str) -> list[str]:
        """For a table that has a row for each label that was checked, with the result in another column."""
        value = self._value("its score", score)
        if self.min_score is None and not self._is_unsure(value):
            return [label] if self._is_present(value) else []
        marked = self._marked(label, value, FLAGS)
        return [] if marked is None else [marked]

    def as_class(self, flag: str) -> list[str]:
        """For a single column of flags. Empty if the image is to be ignored."""
        marked = self._marked("its label", self._value("its label", flag), FLAGS)
        return ["0"] if marked is None else [] if marked.startswith(UNSURE) else ["1"]

    def check_mix(self, values: Collection[str]) -> None:
        """One key says what both -1 and n/a mean, which will not do if only one of them means unsure."""
        missing = sorted(text for text in values if text and is_blank(text))
        if missing and -1 in map(parse_score, values) and self.uncertain != "negative":
            raise ValueError(f"its flags have both -1 and {missing[0]}. Write -1 wherever one is unsure, and 0 for no")

    def _value(self, name: str, text: str) -> float:
        """0 for an empty cell, and NaN for one that says that its value is missing."""
        if (value := parse_score(text)) is None:
            raise ValueError(f"{text!r:.40} for {name} is neither a flag nor a number")
        if text and math.isnan(value) and not self.uncertain:
            raise ValueError(f"{text!r} for {name} is neither yes nor no. {_HOW_IT_COUNTS}")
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

    def _marked(self, name: str, value: float, form: str) -> str | None:
        if self._is_unsure(value):
            return {"positive": name, "ignore": UNSURE + name, "negative": None}[str(self.uncertain)]
        if value == -1 and form != SIGNS:
            raise ValueError(f"-1 for {name} stands beside 0 or blanks, so it may mean unsure. {_HOW_IT_COUNTS}")
        if self.min_score is not None:
            return name if value >= self.min_score else None
        if value not in (0, 1, -1):
            raise ValueError(
                f"{value:g} for {name} is neither 0 nor 1. For votes or probabilities, set DATA.TABLE.MIN_SCORE to the "
                "least that means yes. For numbers to predict, set DATA.REGRESSION"
            )
        return name if value == 1 else None

    def _with_most_votes(self, names: Sequence[str], values: list[float]) -> list[str]:
        if min(values) < 0 or not (all(value % 1 == 0 for value in values) or abs(sum(values) - 1) < 0.05):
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
        raise ValueError(
            f"the votes for {' and '.join(names)} are tied. Correct them, or choose one:{indented(options)}"
        )
