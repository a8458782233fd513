"""Labels that are read as classes, but seem to be measurements."""

from yacs.config import CfgNode

from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log

from ..sources.entries import is_number
from ..sources.source import Source
from .number_text import is_numeric

_LEAST_CLASSES = 8  # Fewer may well be grades, such as 1.5 and 2.5.


def check_for_measurements(source: Source, config: CfgNode) -> None:
    """Each value would become a class of its own, with an image or two."""
    classes = source.classes
    numeric = [name for name in classes if is_numeric(name)]
    if config.DATA.REGRESSION is not None or len(numeric) < max(_LEAST_CLASSES, 0.9 * len(classes)):
        return
    are_fractions = 3 * sum(not is_number(name.removeprefix("-")) for name in numeric) > len(numeric)
    mostly_differ = 2 * len(classes) > len(source)
    message = (
        f"The labels in {source.origin} look like measurements: {len(classes)} different values on {len(source)} "
        f"images, such as {', '.join(numeric[:3])}. To predict them as numbers, use --cfg regression.yaml or add "
        "--opts DATA.REGRESSION true. If they are classes, set that key to false."
    )
    if are_fractions and mostly_differ:
        raise DataError(message)
    if are_fractions or mostly_differ:
        log.warning(message)
