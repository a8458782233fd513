"""`train`: trains a model, or resumes its run."""

from vitkiln.engine.training.dry_run import dry_run
from vitkiln.engine.training.trainer import run_training
from vitkiln.scripts.job import Job


def run(job: Job) -> None:
    (dry_run if job.args.dry_run else run_training)(job.config, job.device, job.reader)
