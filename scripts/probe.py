"""`probe`: fits a linear head to a frozen backbone's features, and saves the two as an ordinary checkpoint."""

import time
from pathlib import Path

from vitkiln.engine.checkpoint.files import check_saveable, save_config, write_checkpoint
from vitkiln.engine.inference.calibration import CALIBRATION
from vitkiln.engine.probe.fitting import ids_to_fit
from vitkiln.engine.probe.probing import Probing
from vitkiln.engine.report.page import PAGE, Report, write_report
from vitkiln.engine.resolve import describe_probe, resolve_for_probing
from vitkiln.engine.tasks.reports import list_held_out
from vitkiln.engine.training.state import Best
from vitkiln.models.weights.names import BEST, list_checkpoints
from vitkiln.scripts.job import Job
from vitkiln.scripts.outputs import maker_from_backbone
from vitkiln.utils.distributed import rank, wait_for_slow_start
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log
from vitkiln.utils.metrics import Metrics, discard_metrics
from vitkiln.utils.run_files import discard_run_files, discard_run_folder, lock_folder, write_result
from vitkiln.utils.storage.places import local_path, local_weights


def run(job: Job) -> None:
    folder, began = local_path(job.config.OUTPUT), time.monotonic()
    with lock_folder(folder):
        if list_checkpoints(folder):
            raise RunError(f"{folder} holds a training run. Give the probe a folder of its own, as with --tag probe")
        resolved = resolve_for_probing(job.config, job.reader)
        probing = Probing(resolved, job.device)
        config, model, backbone, train_set = probing.config, probing.model, probing.backbone, probing.train_set
        check_saveable(model)
        if replaces_a_probe := (folder / BEST).exists():
            local_weights(folder / BEST)  # From a bucket, it is fetched to be checked.
        maker = maker_from_backbone("probe", probing)
        with write_result(folder, [BEST], maker, job.args.overwrite, "--tag or --output") as drafts:
            val = backbone.features(probing.val_set, "validation")
            train = backbone.features(train_set, "training", ids_to_fit(train_set), config.DATA.MAX_BAD_IMAGES)
            head = probing.loaded_head  # The other ranks have no features, and so need no fitted head.
            if rank() == 0:
                head, penalty, _ = probing.fit(train)
            wait_for_slow_start()
            result = probing.score(head, val)
            if rank() != 0:
                return

            predictor = probing.predictor_with(head)
            best, description = Best(*probing.task.best_metric), describe_probe(resolved, penalty, len(train.ids))
            best.update(result.metrics)
            state = {"model": model.state_dict(), "epoch": 0, "step": 0, **best.state_dict()}
            write_checkpoint(drafts / BEST, state | description)
        if replaces_a_probe:
            _discard_reports(folder)
        save_config(config, folder, description["resolved"])
        list_held_out(probing.val_set, folder)
        with Metrics(folder, resume_step=0, redo_val=True, wandb=config if config.USE_WANDB else None) as metrics:
            metrics.write("val", 0, 0, result.metrics)
        seconds = time.monotonic() - began
        probing.task.write_report(result.totals, probing.val_set, folder)
        about = (job.args.words, predictor, probing.task, probing.val_set, result, lambda: train_set)
        write_report(Report("Linear probe", *about, seconds=seconds), folder)
    if (folder / PAGE).exists():
        log.info(f"To see the mistakes, open {folder / PAGE}")
    log.info(f"Done. {str(best).capitalize()}. The model is {folder / BEST}")


def _discard_reports(folder: Path) -> None:
    """Delete the files of the earlier probe and of its evaluations, but not those that are about the data.

    A calibration stays, so that the next job which wants it can say that it is for other weights.
    """
    discard_run_files(
        [path for path in folder.iterdir() if path.name not in ("check_data.json", "preview.png", CALIBRATION)]
    )
    for evaluation in folder.glob("eval_*/"):
        discard_run_folder(evaluation)
    discard_metrics(folder)
