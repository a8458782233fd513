"""`calibrate`: makes a run's probabilities mean what they say, and lets its model decline an image."""

import re
from pathlib import Path

import torch

from vitkiln.engine.inference.calibration import CALIBRATION, write_calibration
from vitkiln.engine.inference.load import load_trained
from vitkiln.engine.predictor import Predictor
from vitkiln.engine.probe.calibrating import calibrate
from vitkiln.engine.tasks.build import build_supervised_task
from vitkiln.engine.tasks.confidence import Goal
from vitkiln.scripts.job import Job
from vitkiln.utils.distributed import world_size
from vitkiln.utils.errors import RunError, indented
from vitkiln.utils.log import log
from vitkiln.utils.run_files import lock_folder
from vitkiln.utils.storage.places import local_path, writing
from vitkiln.utils.storage.urls import is_url


def run(job: Job) -> None:
    args = job.args
    goal = Goal(0.95 if args.keep is None else args.keep, args.precision)
    if not all(0 < share < 1 for share in goal if share is not None) or world_size() > 1:
        raise RunError(
            "Usage, in one process: calibrate --resume RUN [--others FOLDER] [--keep 0.95] [--precision 0.99]. "
            "Shares lie between 0 and 1."
        )
    trained = load_trained(job.config, job.device, job.reader)
    trained.require_classifier()
    if "config" not in trained.run:
        raise RunError(f"{trained.origin} is no checkpoint of a run. Calibrate the run, and then export it.")
    if trained.config.TEXT.ENABLED:
        raise RunError("An image-text model has no fixed classes to calibrate for.")
    others = Predictor(trained, job.device).given(args.others) if args.others else None

    named = args.resume or job.config.OUTPUT
    location = re.sub(r"/[^/]*\.pth$", "", named) if is_url(named) else Path(trained.origin).parent
    with writing(location, "--resume"), lock_folder(folder := local_path(location), "--resume"):
        calibration = calibrate(trained, job.device, others, goal)
        write_calibration(calibration, trained.model, trained.spec.preprocessing, folder)

    task = build_supervised_task(trained.config)
    task.limits = torch.tensor(calibration.limits, dtype=torch.float64)
    if task.gives_probabilities:
        log.info(f"Temperature {calibration.temperature:.3g}")
    if limits := task.describe_limits(trained.output_names):
        log.info(limits)
    lines = [f"{name:<26}{figure:6.2f}%" for name, figure in calibration.figures.items()]
    log.info(f"By cross-validation, on images that had no part in the choice:{indented(lines)}")
    log.info(
        f"Wrote {location}/{CALIBRATION}. An unknown image that is much like one of the classes is mostly accepted."
    )
