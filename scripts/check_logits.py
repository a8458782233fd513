"""`check-logits`: runs the teacher again and compares it with the store."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from vitkiln.data.build import build_sweep_loader
from vitkiln.data.loading.batch import Batch
from vitkiln.data.loading.loader import Loader
from vitkiln.data.loading.parts import StoredLogits
from vitkiln.data.sampling.samplers import SweepSampler
from vitkiln.data.store.manifest import read_manifest
from vitkiln.data.store.outputs import EMBEDDING, PATCHES
from vitkiln.data.store.patches import FeatureMap, PatchFormat, projection_on, sample_tokens
from vitkiln.data.store.records import TopK, TopKFormat
from vitkiln.data.store.store import LogitStore, StoreSettings
from vitkiln.engine.inference.evaluate import checked_finite
from vitkiln.engine.resolve import resolve_for_teacher
from vitkiln.engine.teacher.members import teacher_changes, warn_of_students_flags
from vitkiln.engine.teacher.model import Teacher
from vitkiln.scripts.job import Job
from vitkiln.utils.errors import RunError, indented
from vitkiln.utils.log import log
from vitkiln.utils.meters import RunningSums
from vitkiln.utils.random import KeyedRng
from vitkiln.utils.storage.places import local_path

# One view's KL may be this many times the tolerance. The mean alone would hide a few views that are entirely wrong.
OUTLIER_FACTOR = 25


def run(job: Job) -> None:
    config = job.config
    if not config.DISTILL.TEACHER_LOGITS_PATH:
        raise RunError("check-logits needs a store: --opts DISTILL.TEACHER_LOGITS_PATH DIR")
    if config.DISTILL.TEACHER:
        warn_of_students_flags(job.args)
    read_manifest(local_path(config.DISTILL.TEACHER_LOGITS_PATH))  # Without a store, say so before loading the teacher.
    resolved = resolve_for_teacher(config, job.device, job.reader, scores=False)
    config, teacher, train = resolved.config, resolved.teacher, resolved.train_set
    assert teacher is not None and train is not None
    store = LogitStore(train, StoreSettings.from_config(config))
    wanted = store.settings.epochs_to_save()
    epochs = [epoch for epoch in store.epochs if epoch in wanted]
    if not epochs:
        raise RunError(f"{store.folder} has no complete epoch from {wanted[0]} to {wanted[-1]}. Run save-logits.")
    if len(epochs) < len(wanted):
        log.warning(f"Only {len(epochs)} of the config's {len(wanted)} epochs are complete. Checking those.")
    if teacher.widths != store.manifest.widths:
        raise RunError(f"{store.folder} does not match this teacher, whose features have another width.")
    store.require_images()
    store.require_complete(epochs)

    problems, order = teacher_changes(store.manifest, teacher.identity()), store.order()
    parts = [*teacher.other_inputs, StoredLogits(store.reader(store.manifest.outputs))]
    loader = build_sweep_loader(store.dataset, store.recipe, teacher.config, parts)
    for epoch in epochs:
        slots = _slots_to_check(order.length, epoch, config.DISTILL.CHECK_SAMPLES)
        loader.sampler.set_views(epoch, *order.views(epoch).at(slots))
        problems += _check_epoch(store, epoch, loader, teacher, config.DISTILL.CHECK_TOLERANCE)
    if problems:
        raise RunError(f"{store.folder} does not match this teacher:{indented(problems)}")
    log.info("The store matches the teacher.")


def _check_epoch(
    store: LogitStore, epoch: int, loader: Loader[SweepSampler], teacher: Teacher, tolerance: float
) -> list[str]:
    """Log how well each output agrees with the store, and return a line for each that agrees too little."""
    sums, problems = {output: RunningSums(loader.device) for output in store.formats}, []
    for batch, outputs in teacher.run_over(loader, f"epoch {epoch}"):
        for output, fresh in checked_finite(outputs, batch, loader.dataset, "teacher").items():
            if isinstance(format := store.formats[output], PatchFormat):
                agreement, error = _compare_patches(batch, fresh, format, epoch)
            else:
                agreement, error = _compare(batch, fresh, output)
            outliers = (error > OUTLIER_FACTOR * tolerance).sum()
            sums[output].add(len(error), {"agreement": agreement.sum(), "error": error.sum(), "outliers": outliers})
    for output, format in store.formats.items():
        views, means = sums[output].take_means()
        far_off = round(means["outliers"] * views)
        if isinstance(format, TopKFormat):
            summary = f"top-1 agreement {means['agreement']:.2%}, mean KL {means['error']:.2e}"
        else:
            summary = f"mean cosine {means['agreement']:.5f}, relative squared error {means['error']:.2e}"
        summary += f", {far_off} views far off"
        where = f"epoch {epoch}, {output}" if len(sums) > 1 or output == PATCHES else f"epoch {epoch}"
        log.info(f"{where}: {views} views, {summary}")
        if not means["error"] <= tolerance or far_off:
            problems.append(f"{where}: {summary}")
    return problems


def _compare_patches(
    batch: Batch, fresh: FeatureMap, format: PatchFormat, epoch: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each view's cosine and error.

    The cosine includes what compression loses. The error counts only what goes beyond the nearest of its levels.
    """
    stored, projection = batch.teacher_patches, projection_on(format.projection, fresh.tokens.device)
    assert stored is not None
    tokens = sample_tokens(fresh, format.tokens, epoch, batch.positions.cpu().numpy()).tokens
    exact, saved = projection.components(tokens), (stored.tokens - projection.mean) @ projection.axes.T
    excess = (exact - saved).abs() - (exact - projection.values(projection.quantise(tokens))).abs()
    sizes = exact.square().sum((1, 2))
    error = excess.square().sum((1, 2)) / sizes.clamp(min=sizes.mean() / 10 + 1e-12)
    return F.cosine_similarity(tokens.float(), stored.tokens, dim=2).mean(1), error


def _compare(batch: Batch, fresh: torch.Tensor, output: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each view's agreement with its stored output, and its error."""
    if output != EMBEDDING and batch.teacher_top is not None:
        return fresh.argmax(1) == batch.teacher_top.classes[:, 0], _divergence(batch.teacher_top, fresh.log_softmax(1))
    stored = batch.teacher_embeddings if output == EMBEDDING else batch.teacher_logits
    assert stored is not None
    sizes = fresh.square().sum(1)  # A single value may be close to 0, so the batch's mean sets a floor.
    error = (fresh - stored).square().sum(1) / sizes.clamp(min=sizes.mean() / 10 + 1e-30)
    return F.cosine_similarity(fresh, stored), error


def _slots_to_check(length: int, epoch: int, samples: int) -> NDArray[np.int64]:
    """Return all of an epoch's slots, or about `samples` of them in whole pairs from all over it."""
    if not 0 < samples < length:
        return np.arange(length)
    pairs = np.sort(KeyedRng("check", epoch).permutation(length // 2)[: (samples + 1) // 2])
    return (2 * pairs[:, None] + np.arange(2)).ravel()


def _divergence(stored: TopK[torch.Tensor], fresh: torch.Tensor) -> torch.Tensor:
    """Return the KL from stored to fresh. The classes outside the top K count as one, as they do in the store."""
    classes = stored.classes.long()
    fresh_rest = fresh.scatter(1, classes, -1e4).logsumexp(1, keepdim=True)
    fresh = torch.cat([fresh.gather(1, classes), fresh_rest], dim=1)
    target = torch.cat([stored.log_probs, stored.log_rest[:, None]], dim=1)
    return F.kl_div(fresh, target, reduction="none", log_target=True).sum(1)
