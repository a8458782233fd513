"""`save-logits`: runs the teacher once on every view of each epoch."""

from vitkiln.config import origin_of
from vitkiln.engine.teacher.members import warn_of_students_flags
from vitkiln.engine.training.save_logits import save_store
from vitkiln.scripts.job import Job
from vitkiln.utils.errors import RunError


def run(job: Job) -> None:
    config = job.config
    # A checkpoint's config may say where a store is read, but not where one is written.
    from_checkpoint = not job.args.cfg and origin_of(config, "DISTILL.TEACHER_LOGITS_PATH") == job.args.resume
    if not config.DISTILL.TEACHER_LOGITS_PATH or from_checkpoint:
        raise RunError("save-logits needs a folder: --opts DISTILL.TEACHER_LOGITS_PATH DIR")
    if config.DISTILL.TEACHER:
        warn_of_students_flags(job.args)
    save_store(config, job.device, job.reader, job.args.dry_run)
