"""The run's list of unreadable training images, over all ranks and restarts."""

from pathlib import Path

from vitkiln.data.loading.loader import TrainLoader
from vitkiln.utils.distributed import from_all_ranks, rank
from vitkiln.utils.messages import too_many_bad_images
from vitkiln.utils.run_files import write_run_file


def list_bad_images(loader: TrainLoader, path: Path) -> None:
    """Every rank calls this at the same step, so that all stop together when their total exceeds the budget."""
    errors = {error for of_rank in from_all_ranks(loader.bad_images) for error in of_rank.values()}
    if errors and rank() == 0:
        earlier = path.read_text("utf-8").splitlines() if path.exists() else []
        with write_run_file(path) as file:
            file.write("".join(f"{line}\n" for line in sorted({*earlier, *errors})).encode(errors="replace"))
    if len(errors) > loader.batches.max_bad_images:
        raise too_many_bad_images(sorted(errors), loader.batches.max_bad_images)
