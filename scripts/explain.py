"""`explain`: for each image file, a picture of it beside its heat map."""

from collections import Counter
from pathlib import Path

import numpy as np
import PIL.Image

from vitkiln.data.render.frames import shrunk
from vitkiln.engine.inference.heat_maps import paint_heat
from vitkiln.engine.inference.load import load_trained
from vitkiln.engine.predictor import Predictor
from vitkiln.engine.tasks.reports import write_csv
from vitkiln.scripts.job import Job
from vitkiln.scripts.outputs import maker_from_model
from vitkiln.utils.distributed import world_size
from vitkiln.utils.errors import RunError, unreadable_images
from vitkiln.utils.log import log, progress
from vitkiln.utils.run_files import write_result

_TABLE = "explanations.csv"
_LONGEST_SIDE = 1024


def run(job: Job) -> None:
    args, folder = job.args, job.args.to
    if not args.paths or not folder or folder.is_file() or world_size() > 1:
        raise RunError("Usage, in one process: explain --resume RUN FILE_OR_FOLDER... --to FOLDER [--class NAME]")
    if inside := [path for path in args.paths if folder.resolve().is_relative_to(Path(path).expanduser().resolve())]:
        raise RunError(f"--to: {folder} is inside {inside[0]}, where its pictures would count as photos.")
    predictor = Predictor(load_trained(job.config, job.device, job.reader, calibrated=True), job.device)
    images = predictor.given(args.paths)
    maps, files = predictor.heat_maps(images, getattr(args, "class")), list(map(images.name, range(len(images))))
    names, rows = _picture_names(files), {}
    with write_result(folder, [_TABLE, *names], maker_from_model(args, predictor.trained), args.overwrite) as drafts:
        for index, heat in progress(maps, "explain", len(images)):
            sample = images.sample(index)
            photo = shrunk(sample.image, _LONGEST_SIDE)
            painted = paint_heat(photo, heat.on_photo(sample.size, photo.shape[:2]))
            PIL.Image.fromarray(np.hstack([photo, painted])).save(drafts / names[index], quality=90)
            rows[index] = [files[index], names[index], predictor.classes[heat.output], float(f"{heat.value:.6g}")]
        errors = {index: str(images.sample(index).error) for index in range(len(images)) if index not in rows}
        if not rows:
            raise unreadable_images(errors, len(images))
        header = (
            ["file", "picture", "class", "probability"]
            if predictor.task.gives_probabilities
            else ["file", "picture", "column", "value"]
        )
        write_csv(drafts / _TABLE, header, (rows[index] for index in sorted(rows)))
    log.info(f"Wrote {len(rows)} pictures and {_TABLE} in {folder}")
    if errors:
        raise unreadable_images(errors, len(images))


def _picture_names(files: list[str]) -> list[str]:
    """Name each picture after its photo. Namesakes, in any letter case, get a number."""
    names, seen = [], Counter[str]()
    for file in files:
        stem = Path(file).stem[:60]
        seen[stem.casefold()] += 1
        names.append(f"{stem}.heat{seen[stem.casefold()] if seen[stem.casefold()] > 1 else ''}.jpg")
    return names
