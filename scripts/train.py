"""`train`: trains a model, or resumes its run."""

from vitkiln.engine.training.dry_run import dry_run
from vitkiln.engine.training.trainer import run_training
from vitkiln.scripts.job import Job


def run(job: Job) -> None:
    if job.args.dry_run:
        dry_run(job.config, job.device, job.reader)
    else:
        run_training(job.config, job.device, job.reader, job.args.words)
