"""Images that the model does not get to see: unreadable ones, and the edges that a central crop cuts off."""

import statistics
from pathlib import Path

from yacs.config import CfgNode

from vitkiln.data.build import build_eval_crop
from vitkiln.data.datasets.images import Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.loading.loader import TrainLoader
from vitkiln.utils.distributed import from_all_ranks, rank
from vitkiln.utils.errors import escaped, too_many_bad_images
from vitkiln.utils.log import log
from vitkiln.utils.run_files import write_lines

_IMAGES = 31
_LEAST_SHARE = 0.4  # The usual crop keeps 57% of a 4:3 photo, and 43% at 16:9.


def list_bad_images(loader: TrainLoader, path: Path) -> None:
    """Every rank calls this at the same step, so that all stop together when their total exceeds the budget."""
    errors = {error for of_rank in from_all_ranks(loader.bad_images) for error in of_rank.values()}
    if errors and rank() == 0:
        earlier = path.read_text("utf-8", "surrogateescape").splitlines() if path.exists() else []
        write_lines(path, sorted({*earlier, *map(escaped, errors)}))
    if len(errors) > loader.batches.max_bad_images:
        raise too_many_bad_images(sorted(errors), loader.batches.max_bad_images)


def warn_of_lost_edges(config: CfgNode, val_set: Images) -> None:
    if isinstance(val_set, StreamImages) or rank() != 0:
        return
    crop, stretch = build_eval_crop(config), 1.0
    if crop.mode == "center" and not (config.DATA.NAFLEX.ENABLED or config.DATA.ASPECT_BUCKETS):
        stretch = statistics.median(
            max(aspect, 1 / aspect) for aspect in map(val_set.aspect, val_set.some_ids(_IMAGES))
        )
    if (share := min(crop.pct, 1) ** 2 / stretch) < _LEAST_SHARE:
        cause = f", whose aspect is {stretch:.1f} to 1" if stretch > 1 else ""
        log.warning(
            f"The evaluation crop keeps only {share:.0%} of the typical image{cause}. "
            "To use all of it, add --opts TEST.CROP false AUG.CROP_FOLLOWS_ASPECT true"
        )
