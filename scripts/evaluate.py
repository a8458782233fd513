"""`evaluate`, or `--eval`: scores a trained model. It needs no training split."""

import hashlib
import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values, set_value
from vitkiln.data.build import build_eval_loader
from vitkiln.data.datasets.factory import open_data
from vitkiln.data.datasets.images import Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.loading.parts import BatchPart
from vitkiln.data.reading_rules import UNRECORDED_VERSION
from vitkiln.engine.checkpoint.compatibility import warn_if_holdout_moved
from vitkiln.engine.checkpoint.files import save_config
from vitkiln.engine.evaluate import evaluate, scored_classes
from vitkiln.engine.guards.leakage import warn_if_trained_on
from vitkiln.engine.inference import TrainedModel, load_trained
from vitkiln.engine.precision import Precision, build_precision
from vitkiln.engine.reports.files import list_held_out, write_csv
from vitkiln.engine.tasks.base import Task
from vitkiln.engine.tasks.build import batch_parts_of, build_task
from vitkiln.engine.tasks.embedding import NearestNeighbours
from vitkiln.engine.teacher.feed import runs_online
from vitkiln.engine.teacher.members import load_members
from vitkiln.engine.teacher.model import Teacher
from vitkiln.engine.teacher.unlabelled import validation_parts
from vitkiln.models.classes import check_coverage
from vitkiln.utils.config import validators
from vitkiln.utils.config.flags import read_opts
from vitkiln.utils.config.schema import Fact
from vitkiln.utils.distributed import rank, wait_for_slow_start
from vitkiln.utils.errors import RunError
from vitkiln.utils.lock import lock_folder
from vitkiln.utils.log import log
from vitkiln.utils.metrics import Metrics, own_val_lines
from vitkiln.utils.tables import to_columns
from vitkiln.utils.user_code import user_code

from .job import Job


def run(job: Job) -> None:
    if job.args.sizes:
        _score_each_size(job)
    else:
        _score(job)


def _score_each_size(job: Job) -> None:
    config, lines = job.config, []
    key, unit = ("DATA.NAFLEX.EVAL_SEQ_LEN", "tokens") if config.DATA.NAFLEX.ENABLED else ("TEST.IMG_SIZE", "pixels")
    sizes = [setting.value for size in job.args.sizes for setting in read_opts([key, size], SCHEMA, "--sizes")]
    patch = config.MODEL.NAFLEXVIT.PATCH_SIZE
    if unit == "pixels" and config.MODEL.TYPE == "naflexvit" and any(size % patch for size in sizes):
        raise RunError(f"--sizes must be multiples of this model's patch size, {patch}.")
    for size in sizes:
        at_size = config.clone()
        set_value(at_size, key, size)
        figures, scored = _score(replace(job, config=at_size))
        lines.append({unit: size} | {name: round(value, 4) for name, value in figures.items()})
    if rank() == 0:
        # A table of other data or settings goes beside the last size's files, and spares the run's own.
        is_runs_own = not scored or scored.keys() <= {"report", "weights", "data", "fingerprint", key}
        path = Path(config.OUTPUT, "" if is_runs_own or not scored else scored["report"], "sizes.csv")
        header, rows = list(lines[0]), [list(line.values()) for line in lines]
        write_csv(path, header, rows)
        log.info(f"Wrote {path}:\n{to_columns(header, rows)}")


def _score(job: Job) -> tuple[dict[str, float], dict[str, Any] | None]:
    """The `val` line and, on the first rank, how it differs from the run's own evaluation."""
    config, folder = job.config, Path(job.config.OUTPUT)
    with lock_folder(folder):
        precision = build_precision(config, job.device)
        trained = load_trained(config, job.device, job.reader, also_ema=True)
        _, val_set = open_data(config, trained.fixed_classes if trained.classifies else None, trains=False)
        classes = trained.classes_for(val_set.classes) if trained.classifies else val_set.classes
        check_coverage(classes, val_set.present_classes())
        _check_holdout(config, trained, val_set)
        _suggest_present_classes(config, val_set)
        config.MODEL["NUM_CLASSES"] = len(classes) or trained.num_outputs
        task = _choose_task(job, trained, val_set)
        parts = [*batch_parts_of(task, val_set, training=False), *_teachers_outputs(job, trained, val_set, precision)]
        loader = build_eval_loader(config, val_set, parts)
        wait_for_slow_start()

        among = scored_classes(config, val_set)
        result = evaluate(task, trained.model, classes, loader, precision, ema=trained.ema, among=among)
        if rank() != 0:
            return result.metrics, None
        scored = _describe_if_not_the_runs_own(config, trained, val_set)
        with Metrics(folder, wandb=config if config.USE_WANDB else None) as metrics:
            metrics.write("val", trained.run.get("epoch", 0), trained.run.get("step", 0), result.metrics, scored)
        if scored:
            folder /= scored["report"]
            folder.mkdir(exist_ok=True)
        if not (folder / "config.yaml").exists():  # Never replace the config that a training run saved.
            save_config(config, folder)
        if not (folder / "held_out.txt").exists():
            list_held_out(config, val_set, folder)
        with user_code(f"{type(task).__name__}.write_report") if config.TRAIN.TASK else nullcontext():
            task.write_report(result.totals, val_set, folder)
    return result.metrics, scored


def _choose_task(job: Job, trained: TrainedModel, val_set: Images) -> Task:
    if trained.classifies or not val_set.labelled:
        return build_task(job.config, None, val_set, job.device)
    log.warning(f"{trained.origin} has no classifier head, so its features are scored by their nearest neighbours.")
    trained.drop_head()
    return NearestNeighbours(job.config)


def _teachers_outputs(job: Job, trained: TrainedModel, val_set: Images, precision: Precision) -> list[BatchPart]:
    """For validation images without labels."""
    config, online = job.config, None
    if not val_set.labelled and runs_online(config):
        members = load_members(config, job.device, job.reader, trained.run.get("teacher", {}))
        online = Teacher(config, members, val_set, val_set, precision)
    return validation_parts(config, online, val_set)


def _describe_if_not_the_runs_own(config: CfgNode, trained: TrainedModel, val_set: Images) -> dict[str, Any] | None:
    """What is being scored, if that differs from the folder's config.yaml. `report` names a subfolder for its files."""
    folder = Path(config.OUTPUT)
    if not (folder / "config.yaml").exists():
        return None
    saved, current = config_values((folder / "config.yaml").read_text("utf-8")), config_values(config)
    source, keys = Path(trained.origin).resolve(), list(SCHEMA.having(Fact.SCORED))
    if any(folder.glob("ckpt_*.pth")):
        is_runs_model = source.parent == folder.resolve() and source.match("ckpt_*.pth")
    else:  # The folder is that of an earlier evaluation.
        named = saved.get("MODEL.RESUME") or saved.get("MODEL.PRETRAINED") or saved.get("MODEL.TIMM.NAME")
        named = named or saved["MODEL.TRANSFORMERS.NAME"]
        is_runs_model = source == Path(named).resolve()
        keys.append("MODEL.CLASS_LIST")
    scored = {name: current[name] for name in keys if not _same(name, saved.get(name), current[name])}
    if is_runs_model and not scored and _has_the_runs_images(trained, val_set, folder):
        return None
    data = config.DATA.FACTORY or config.DATA.VAL_PATH or config.DATA.DATA_PATH
    scored = {"weights": trained.origin, "data": data, "fingerprint": val_set.fingerprint, **scored}
    return {"report": f"eval_{hashlib.sha256(json.dumps(scored).encode()).hexdigest()[:8]}", **scored}


def _has_the_runs_images(trained: TrainedModel, val_set: Images, folder: Path) -> bool:
    if Path(trained.origin).resolve().parent == folder.resolve():
        if "val_fingerprint" in trained.run:
            return bool(trained.run["val_fingerprint"] == val_set.fingerprint)
        if trained.run.get("read_version", UNRECORDED_VERSION) != val_set.decoding.version:
            return False
    # Without a fingerprint there is only the number of images to go by.
    counts = [line.get("samples") for line in own_val_lines(folder)]
    return isinstance(val_set, StreamImages) or counts[-1:] in ([], [len(val_set)])


def _same(name: str, saved: Any, current: Any) -> bool:
    if SCHEMA.keys[name].validator is validators.path and saved and current:
        return Path(saved).resolve() == Path(current).resolve()
    return bool(saved == current)


def _check_holdout(config: CfgNode, trained: TrainedModel, val_set: Images) -> None:
    warn_if_trained_on(trained.run, trained.origin, config, val_set)
    is_by_position = config.DATA.VAL_HOLDOUT and not val_set.decoding.rules.holds_out_by_name
    if is_by_position and "plan" in trained.run and isinstance(trained.run.get("config"), str):
        train_set, _ = open_data(config, trained.fixed_classes, trains=True)
        assert train_set is not None
        warn_if_holdout_moved(trained.run, train_set)


def _suggest_present_classes(config: CfgNode, val_set: Images) -> None:
    present, known = len(val_set.present_classes()), len(val_set.classes)
    if present and config.TEST.PRESENT_CLASSES_ONLY:
        log.info(f"Scoring among the {present} of {known} classes that validation has")
    elif 0 < present < known:
        log.info(
            f"Validation has {present} of the model's {known} classes, and is scored among all {known}. Figures for "
            "subsets such as ImageNet-R and -A are usually published with TEST.PRESENT_CLASSES_ONLY true."
        )
