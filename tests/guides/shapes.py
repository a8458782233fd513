"""Comparing the output that a page shows with what a run on shrunk data prints."""

import re

FLOWERS = ["daisy", "dandelion", "roses", "sunflowers", "tulips"]
GARMENTS = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]

# What may differ between a page and a run, and what replaces it on both sides. All else must be equal.
VARYING = [
    (r"^\d\d:\d\d:\d\d ", ""),  # The log's time stamp.
    (r"\d\w*\.(jpg|png)", "PHOTO"),
    (rf"\b({'|'.join(FLOWERS + GARMENTS)})\b", "CLASS"),
    (r"(?<![A-Za-z\d])(?<![A-Za-z]-)-?\d+(,\d{3})*(\.\d*)?(e[-+]\d+)?", "#"),  # But not in top-1, float32 or f1_macro.
    (r"ckpt_step_#_", "ckpt_"),  # A signal may come at the end of an epoch.
    (r"# (s|min|h)\b", "TIME"),
    (r"\+?#, (within|more than) noise", "VERDICT"),
    (r"# (MB|GB)\b", "SIZE"),
    (r"\s+", " "),  # Tables are padded to their widest cell,
    (r" \]", "]"),  # and so are NumPy's arrays.
]


def shape(line):
    """Return the line with placeholders for what varies."""
    for pattern, placeholder in VARYING:
        line = re.sub(pattern, placeholder, line)
    return line.strip()


def same_shape(shown, printed):
    """Compare two lines. Within the shown one, ` ... ` stands for any words."""
    parts = [re.escape(shape(part)) for part in shown.split(" ... ")]
    return re.fullmatch(" .* ".join(parts), shape(printed)) is not None


def first_difference(shown, printed):
    """Return what first fails to match, or None if the texts have the same shape.

    A shown line `...` stands for any lines. So few images cause warnings of their own, so those need not be shown.
    """
    lines = [line for line in printed.splitlines() if line.strip()]
    end = len(lines)

    def past_warnings(places):
        places = set(places)
        for place, line in enumerate(lines):
            if place in places and shape(line).startswith("Warning: "):
                places.add(place + 1)
        return places

    places = {0}  # Each place in `lines` at which the next shown line may lie.
    for line in shown.splitlines():
        if line == "...":
            places = range(min(places), end + 1)
        else:
            places = {place + 1 for place in past_warnings(places) if place < end and same_shape(line, lines[place])}
        if not places:
            return f"This line is not printed in its place: {line}"
    places = past_warnings(places)
    return None if end in places else f"This line is printed and not shown: {lines[max(places)]}"
