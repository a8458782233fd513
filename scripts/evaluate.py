"""`evaluate`, or `--eval`: scores a trained model. It needs no training split."""

import hashlib
import json
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values, saved_values, with_values
from vitkiln.data.datasets.images import Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.migrations.files import upgrade_config
from vitkiln.engine.checkpoint.files import save_config
from vitkiln.engine.inference.load import TrainedModel, load_trained
from vitkiln.engine.inference.scored_data import open_for_calibration, validated_on
from vitkiln.engine.predictor import Predictor
from vitkiln.engine.report.page import PAGE, Report, sparing_the_job, write_report
from vitkiln.engine.report.summary import read_summary
from vitkiln.engine.tasks.reports import list_held_out, write_csv
from vitkiln.models.weights.names import BEST, holds_run
from vitkiln.scripts.job import Job
from vitkiln.utils.config import validators
from vitkiln.utils.config.schema import Fact
from vitkiln.utils.distributed import rank
from vitkiln.utils.errors import DataError, RunError, indented
from vitkiln.utils.log import log
from vitkiln.utils.metrics import Metrics, own_lines
from vitkiln.utils.run_files import lock_folder
from vitkiln.utils.storage.places import local_path
from vitkiln.utils.tables import to_columns
from vitkiln.utils.user_code import user_code


def run(job: Job) -> None:
    if job.args.sizes:
        _score_each_size(job)
    else:
        _score(job)


def _score_each_size(job: Job) -> None:
    config, lines = job.config, []
    key, unit = ("DATA.NAFLEX.EVAL_SEQ_LEN", "tokens") if config.DATA.NAFLEX.ENABLED else ("TEST.IMG_SIZE", "pixels")
    sizes = [SCHEMA.checked({key: size}, "--sizes")[key] for size in job.args.sizes]
    patch = config.MODEL.NAFLEXVIT.PATCH_SIZE
    if unit == "pixels" and config.MODEL.TYPE == "naflexvit" and any(size % patch for size in sizes):
        raise RunError(f"--sizes must be multiples of this model's patch size, {patch}.")
    for size in sizes:
        figures, scored = _score(replace(job, config=with_values(config, {key: size})))
        lines.append({unit: size} | {name: round(value, 4) for name, value in figures.items()})
    if rank() == 0:
        # A table of other data or settings goes beside the last size's files, and spares the run's own.
        is_runs_own = not scored or scored.keys() <= {"report", "weights", "data", "fingerprint", key}
        path = Path(local_path(config.OUTPUT), "" if is_runs_own or not scored else scored["report"], "sizes.csv")
        header, rows = list(lines[0]), [list(line.values()) for line in lines]
        write_csv(path, header, rows)
        log.info(f"Wrote {path}:{indented(to_columns(header, rows).splitlines())}")


def _score(job: Job) -> tuple[dict[str, float], dict[str, Any] | None]:
    """Score the model. Return the `val` line and, on the first rank, how it differs from the run's own."""
    config, folder, split = job.config, local_path(job.config.OUTPUT), job.args.split
    with lock_folder(folder):
        predictor = Predictor(load_trained(config, job.device, job.reader, also_ema=True), job.device)
        job.check_flags_suit(predictor.trained)
        run, task, result = predictor.score(predictor.config, split)
        config, trained, val_set = run.config, predictor.trained, run.val_set
        if rank() != 0:
            return result.metrics, None
        scored = _describe_if_not_the_runs_own(config, trained, val_set)
        if split != "val":
            scored = _describe_other_split(split, scored, config.DATA.DATA_PATH, trained, val_set)
        with Metrics(folder, wandb=config if config.USE_WANDB else None) as metrics:
            metrics.write(
                "val" if split == "train" else split,
                trained.run.get("epoch", 0),
                trained.run.get("step", 0),
                result.metrics,
                scored,
            )
        lines = [] if scored else own_lines(folder)
        if scored:
            folder /= scored["report"]
            folder.mkdir(exist_ok=True)
        if not (folder / "config.yaml").exists():  # Never replace the config that a training run saved.
            save_config(config, folder, run.describe())
        if split == "val" and not (folder / "held_out.txt").exists():
            list_held_out(val_set, folder)
        with user_code(f"{type(task).__name__}.write_report") if config.TRAIN.TASK else nullcontext():
            task.write_report(result.totals, val_set, folder)
        # In a run's folder, the summary stays that of its best checkpoint, and of the job that made it.
        is_runs, origin = holds_run(folder), Path(trained.origin)
        with sparing_the_job():
            report = Report(
                kind="Evaluation",
                command=job.args.words,
                predictor=Predictor(replace(trained, config=config), job.device),
                task=task,
                dataset=val_set,
                result=result,
                open_training=lambda: None if split == "train" else _training_set(config, trained),
                split=split,
                weights=origin.name if origin.exists() else trained.origin,
                lines=lines,
                earlier=read_summary(folder) if is_runs else None,
            )
            write_report(report, folder, with_summary=not is_runs or origin.name == BEST)
    if (folder / PAGE).exists():
        log.info(f"To see the mistakes, open {folder / PAGE}")
    return result.metrics, scored


def _training_set(config: CfgNode, trained: TrainedModel) -> Images | None:
    with suppress(DataError):  # Scoring needs none.
        return open_for_calibration(config, trained.fixed_classes, trained.run)[0]
    return None


def _describe_if_not_the_runs_own(config: CfgNode, trained: TrainedModel, val_set: Images) -> dict[str, Any] | None:
    """Return what is scored, if that differs from the folder's config.yaml. `report` names a folder for its files."""
    folder = local_path(config.OUTPUT)
    if not (folder / "config.yaml").exists():
        return None
    saved = SCHEMA.defaults() | saved_values(upgrade_config((folder / "config.yaml").read_text("utf-8")))
    current = config_values(config)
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


def _describe_other_split(
    split: str, scored: dict[str, Any] | None, data_path: str, trained: TrainedModel, val_set: Images
) -> dict[str, Any]:
    """Return what is scored on another split. Its files go to `eval_test`, if all else is the run's own."""
    facts = {"weights": trained.origin, "data": data_path, "fingerprint": val_set.fingerprint}
    is_plain = not scored or (scored.keys() <= {"report", *facts} and Path(trained.origin).name == BEST)
    return (
        facts
        | (scored or {})
        | {"report": f"eval_{split}{'' if is_plain or not scored else scored['report'][4:]}", "split": split}
    )


def _has_the_runs_images(trained: TrainedModel, val_set: Images, folder: Path) -> bool:
    if Path(trained.origin).resolve().parent == folder.resolve() and "val_fingerprint" in trained.run:
        return validated_on(trained.run, val_set)
    # Without a fingerprint there is only the number of images to go by.
    counts = [line.get("samples") for line in own_lines(folder) if line["split"] == "val"]
    return isinstance(val_set, StreamImages) or counts[-1:] in ([], [len(val_set)])


def _same(name: str, saved: Any, current: Any) -> bool:
    if SCHEMA.keys[name].validator is validators.path and saved and current:
        return Path(saved).resolve() == Path(current).resolve()
    return bool(saved == current)
