"""From a loaded config to the frozen description of a run.

Whatever a checkpoint, pretrained weights, a teacher, a logit store or the data decide is decided here, once. The rules
between keys hold for the result, and nothing changes it afterwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values, dump_config, origin_of, saved_values, with_values
from vitkiln.data.build import Preprocessing
from vitkiln.data.datasets.images import Images
from vitkiln.data.inspection import BACKGROUND, DECODING_KEYS, EVAL_CROP, WHITE_LEVEL, check_pack_decoding
from vitkiln.data.labels.build import target_for
from vitkiln.data.loading.loader import SEGMENTS, TrainLoader, describe_images
from vitkiln.data.migrations.splits import with_recorded_split
from vitkiln.data.resolve import OpenedData, open_data, open_for_training, read_previous_run
from vitkiln.data.sources.entries import as_opts
from vitkiln.data.splits.holdout import HOLDOUT_KEYS, TRAIN, VAL
from vitkiln.data.splits.record import SplitRecord, record_split
from vitkiln.data.splits.spec import PreviousRun, SchemaBySplit
from vitkiln.data.store.manifest import Manifest, find_manifest
from vitkiln.data.store.outputs import EMBEDDING, LOGITS, DistillTargets
from vitkiln.data.store.store import LogitStore, open_store
from vitkiln.engine.checkpoint.files import is_ours
from vitkiln.engine.checkpoint.preprocessing import use_backbone_preprocessing, use_pretrained_preprocessing
from vitkiln.engine.checkpoint.stored_config import describe_origins, restore_config
from vitkiln.engine.device import build_precision
from vitkiln.engine.inference.load import TrainedModel
from vitkiln.engine.inference.scored_data import is_runs_path, open_for_scoring
from vitkiln.engine.tasks.base import Task
from vitkiln.engine.teacher.feed import runs_online
from vitkiln.engine.teacher.members import check_stores_teacher, classes_of, load_members, with_stored_outputs
from vitkiln.engine.teacher.model import Teacher
from vitkiln.models.published import published_run
from vitkiln.models.spec import ModelSpec
from vitkiln.models.weights.names import backbone_of
from vitkiln.models.weights.read import Weights, WeightsReader
from vitkiln.utils.config.schema import Values
from vitkiln.utils.config.validators import AUTO
from vitkiln.utils.distributed import wait_for_slow_start
from vitkiln.utils.errors import RunError, differences, indented
from vitkiln.utils.log import log

_NOT_FOR_PROBING = ("MODEL.RESUME", "TRAIN.TASK", "TRAIN.SIZE_SCHEDULE", "DATA.UNLABELLED", "DATA.UNLABELLED_PATH")


@dataclass(frozen=True)
class ResolvedRun:
    config: CfgNode
    train_set: Images | None  # None when only evaluating.
    val_set: Images
    classes: list[str]  # Of the model.
    schemas: SchemaBySplit  # What had to be detected to read the data.
    embedding_width: int = 0  # If the head is a projection to the teacher's features, and learns no classes.
    teacher: Teacher | None = None  # If it runs in this job.
    store: LogitStore | None = None  # If training reads one. `train_set` then has only the images that it has.
    teacher_widths: dict[str, int] = field(default_factory=dict)  # Of each of its outputs.
    history: Sequence[SplitRecord] = ()  # What the model's earlier epochs, starting weights and teacher trained on.
    legacy_rules: str = ""  # As in `PreviousRun`.
    backbone: Weights | None = None  # For probing, unless its library loads it.

    def describe(self) -> dict[str, Any]:
        """Return what checkpoints and resolved.json record beside the config."""
        preprocessing = Preprocessing.from_config(self.config)
        input_format, output = preprocessing.input_format, EMBEDDING if self.embedding_width else LOGITS
        return {
            "data": dict(self.schemas),
            "input": {
                "shape": str(preprocessing.shape),
                "mean": list(input_format.normalisation.mean),
                "std": list(input_format.normalisation.std),
                "interpolation": input_format.interpolation,
            },
            "target": target_for(self.config).name,
            "outputs": {output: self.config.MODEL.NUM_CLASSES},
            **describe_origins(self.config),
        }


def resolve_for_training(
    config: CfgNode, device: torch.device, reader: WeightsReader, start: Path | None
) -> ResolvedRun:
    """Resolve a run that trains, from the checkpoint `start` if there is one."""
    # 1. A resumed run keeps the values that it began with, and the normalisation follows the weights.
    if resumed := read_resumed(start, reader):
        config = restore_config(config, resumed, str(start))
    config = use_pretrained_preprocessing(config, start, reader)
    taught = DistillTargets.from_config(config)
    if taught.outputs != [LOGITS] and not config.DISTILL.ENABLED:
        named = " and ".join(taught.outputs)
        raise RunError(f"DISTILL.TARGET {named} needs a teacher: add --opts DISTILL.TEACHER transformers:NAME")

    # 2. The runs that this one learns from. A resumed run has recorded them, whatever has become of them since.
    sources = [] if resumed else [_starting_run(ModelSpec.from_config(config), start, reader)]
    if not resumed and (manifest := find_manifest(config.DISTILL.TEACHER_LOGITS_PATH)):
        teachers = check_stores_teacher(config, manifest)
        sources += [] if manifest.teacher_history() else teachers
    # The teacher comes before the data, because images without labels take its classes.
    members = load_members(config, device, WeightsReader(), resumed.get("teacher", {})) if runs_online(config) else []

    # 3. The data. Validation loses every image that one of those runs was trained on.
    opened, history = _open_data(config, resumed, members, sources, is_new=not resumed)
    config, train_set = opened.config, opened.train
    assert train_set is not None
    val_set = opened.without_trained(history)
    # A resumed run reads the segments that it began with, even if the store has grown since.
    pin = resumed.get(SEGMENTS, []) if resumed and not config.TRAIN.ALLOW_CHANGES else None
    store = open_store(train_set, config, pin)
    train_set = store.dataset if store else train_set
    wait_for_slow_start()

    # 4. The teacher's outputs, which decide the width of a head that learns only features.
    teacher = Teacher(config, members, train_set, build_precision(config, device)) if members else None
    widths = teacher.widths if teacher else store.manifest.widths if store else {}
    width = taught.projection_width(widths)
    used = {"MODEL.NUM_CLASSES": width or config.MODEL.NUM_CLASSES}
    config = with_values(config, used | (_sizes_of(store.manifest) if store else {}))
    classes, rules = train_set.classes, opened.previous.legacy_rules
    return ResolvedRun(
        config, train_set, val_set, classes, opened.schemas, width, teacher, store, widths, history, rules
    )


def resolve_for_teacher(
    config: CfgNode, device: torch.device, reader: WeightsReader, start: Path | None = None, scores: bool = True
) -> ResolvedRun:
    """Resolve a job that saves or checks a store, with the split of the checkpoint `start` if there is one.

    Unless the job `scores` the teacher, validation may hold images that the teacher was trained on.
    """
    resumed, stored = read_resumed(start, reader), find_manifest(config.DISTILL.TEACHER_LOGITS_PATH)
    members = load_members(with_stored_outputs(config, stored), device, reader, stored.teacher if stored else {})
    opened, history = _open_data(config, resumed, members, [], is_new=not (resumed or stored))
    config, train_set = opened.config, opened.train
    assert train_set is not None
    val_set = opened.without_trained(history if scores else ())
    wait_for_slow_start()

    # Logits that this config does not use stay in the store's classes, so that its features can still grow.
    taught = DistillTargets.from_config(config)
    classes = stored.classes if stored and LOGITS not in taught.outputs else None
    precision = build_precision(config, device)
    teacher = Teacher(with_stored_outputs(config, stored), members, train_set, precision, classes)
    width = taught.projection_width(teacher.widths)
    config = with_values(config, {"MODEL.NUM_CLASSES": width or config.MODEL.NUM_CLASSES})
    classes, rules = train_set.classes, opened.previous.legacy_rules
    return ResolvedRun(
        config, train_set, val_set, classes, opened.schemas, width, teacher, None, teacher.widths, history, rules
    )


def read_resumed(start: Path | None, reader: WeightsReader) -> dict[str, Any]:
    """Return the contents of the checkpoint `start` if it is ours, and otherwise nothing."""
    return weights.contents if start and is_ours(weights := reader.read(start)) else {}


def _open_data(
    config: CfgNode,
    resumed: dict[str, Any],
    members: Sequence[TrainedModel],
    sources: list[dict[str, Any]],
    is_new: bool,
) -> tuple[OpenedData, list[SplitRecord]]:
    """Open the data as the `resumed` run did. Also return what it, its teacher and its `sources` were trained on."""
    resumed.update(with_recorded_split(resumed, config))  # For the resume check too.
    chosen = _choices_of_teacher(members) if is_new else _choices_of_run(resumed, config.TRAIN.ALLOW_CHANGES)
    opened = open_for_training(config, classes_of(members), previous_run_for_resume(resumed, config), chosen)
    if members and is_new:
        _check_teachers_decoding(members[0], config_values(config), config_values(opened.config))
    _warn_of_other_reading(opened.previous.schemas, opened)
    runs = [*sources, *(member.run for member in members)]
    inherited = [record for run in runs for record in read_previous_run(run, opened.config).history]
    return opened, [*opened.previous.history, *inherited]


def previous_run_for_resume(checkpoint: dict[str, Any], config: CfgNode) -> PreviousRun:
    """Return how a resumed run splits its data: as before, unless the config asks for another holdout.

    `--allow-changes` takes in the images that the run has left unused.
    """
    previous = read_previous_run(checkpoint, config)
    then, now = saved_values(checkpoint.get("config")), config_values(config)
    if not previous.split:
        return previous
    has_holdout = previous.split.holdout or config.DATA.VAL_HOLDOUT or config.DATA.FOLDS
    if has_holdout and any(then.get(name) != now[name] for name in HOLDOUT_KEYS):
        return replace(previous, split=None)
    if config.TRAIN.ALLOW_CHANGES:
        return replace(previous, split=replace(previous.split, rows=previous.split.on(TRAIN, VAL)))
    return replace(previous, keeps_validation=True)


def _choices_of_run(checkpoint: dict[str, Any], allows_changes: bool) -> Values:
    """Return what a resumed run chose from its images. They are inspected again only for a setting taken back."""
    users = checkpoint.get("resolved", {}).get("set by user", ()) if allows_changes else ()
    return {name: value for name, value in saved_values(checkpoint.get("config")).items() if name not in users}


def _sizes_of(store: Manifest) -> Values:
    """Return the store's sizes as keys, so that the saved config shows what training really reads."""
    sizes = {"DISTILL.LOGITS_TOPK": store.topk if LOGITS in store.outputs else 0}
    sizes |= {f"DISTILL.PATCH_{name.upper()}": store.patches.get(name, 0) for name in ("tokens", "components")}
    return {name: size for name, size in sizes.items() if size}


def _choices_of_teacher(members: Sequence[TrainedModel]) -> Values:
    """Return the teacher's background and white level, since it sees the images that its student decodes."""
    values = config_values(members[0].config) if members else {}
    return {name: values[name] for name in (BACKGROUND, WHITE_LEVEL) if values.get(name) not in (None, AUTO)}


def _check_teachers_decoding(teacher: TrainedModel, given: Values, chosen: Values) -> None:
    """Refuse images that need a background or white level, if the teacher has none. It may never have seen such."""
    for name in (BACKGROUND, WHITE_LEVEL):
        is_needed = given[name] == AUTO and chosen[name] not in (AUTO, None, 65535)
        if is_needed and config_values(teacher.config)[name] is None:
            raise RunError(
                f"These images need {name} {chosen[name]}, but the teacher, {teacher.origin}, was trained without "
                f"one. If it has learned such images as they are, add --opts {name} none. Otherwise set the key to "
                "that value."
            )


def _starting_run(model: ModelSpec, start: Path | None, reader: WeightsReader) -> dict[str, Any]:
    """Return what the weights that training starts from record of their own run."""
    source = start or model.weights
    return reader.read(source).contents if source else published_run(model)


def resolve_for_probing(config: CfgNode, reader: WeightsReader) -> ResolvedRun:
    """Resolve `probe` or `audit`, which take any weights as a backbone, and learn only from the labels."""
    if config.TEXT.ENABLED:
        raise RunError("An image-text model has no head to fit. Use `embed` for the features of its image tower.")
    if config.TRAIN.TASK:
        log.warning("TRAIN.TASK is not used here: the head is fitted under TRAIN.LOSS, and gets the usual scores.")
    unused = [name for name in SCHEMA.keys if name.startswith("DISTILL.")] + [*_NOT_FOR_PROBING, "TEST.USE_EMA"]
    values = {name: SCHEMA.keys[name].default for name in unused}
    values["MODEL.PRETRAINED"] = source = backbone_of(config)
    backbone = reader.read(source).as_asked_by(config) if source else None
    corrections = backbone and saved_values(backbone.contents.get("config")).get("DATA.CORRECTIONS")
    if corrections and not config.DATA.CORRECTIONS:
        log.warning(f"The backbone's run had corrections. For its data, add {as_opts('DATA.CORRECTIONS', corrections)}")
    if origin_of(config, "MODEL.LABEL_SMOOTHING") != "--opts":  # The penalty does its job, and is tuned to the data.
        values["MODEL.LABEL_SMOOTHING"] = 0.0
    if config.DATA.SAMPLING != "uniform":  # Every image is used once, so weights must do what sampling would.
        values["TRAIN.CLASS_WEIGHTS"] = config.TRAIN.CLASS_WEIGHTS or config.DATA.SAMPLING
    opened = open_data(with_values(config, values), trains=True).inspected((*DECODING_KEYS, EVAL_CROP))
    assert opened.train is not None
    config = use_backbone_preprocessing(opened.config, reader)
    config = with_values(config, {"DATA.IMG_SIZE": Preprocessing.from_config(config).size})
    history = read_previous_run(_starting_run(ModelSpec.from_config(config), None, reader), config).history
    val_set = opened.without_trained(history)
    wait_for_slow_start()
    classes = opened.train.classes
    return ResolvedRun(config, opened.train, val_set, classes, opened.schemas, history=history, backbone=backbone)


def resolve_for_evaluation(
    config: CfgNode, device: torch.device, reader: WeightsReader, trained: TrainedModel, split: str
) -> ResolvedRun:
    """Resolve a job that scores a trained model on `split`."""
    fixed_classes = trained.fixed_classes if trained.classifies else None
    opened = open_for_scoring(config, fixed_classes, trained.run, split).inspected(DECODING_KEYS)
    config, _, val_set, _ = opened
    check_pack_decoding(val_set)
    has_changed = split == "val" and val_set.fingerprint != trained.run.get("val_fingerprint")
    if has_changed and is_runs_path(config.DATA.DATA_PATH, trained.run):
        _warn_of_other_reading(trained.run.get("resolved", {}).get("data", {}), opened)
    classes = trained.classes_for(val_set.classes) if trained.classifies else val_set.classes
    config = with_values(
        config, {"MODEL.NUM_CLASSES": (len(classes) if trained.classifies else trained.num_outputs) or 1}
    )

    teacher = None
    if runs_online(config) and not val_set.present_classes():  # Its outputs then take the place of the labels.
        members = load_members(config, device, reader, trained.run.get("teacher", {}))
        teacher = Teacher(config, members, val_set, build_precision(config, device))
    return ResolvedRun(config, None, val_set, classes, opened.schemas, trained.run.get("embedding_width", 0), teacher)


def _warn_of_other_reading(recorded: SchemaBySplit, opened: OpenedData) -> None:
    """Warn wherever the data could not be read as the run has `recorded`."""
    changes = [
        f"{split} {line}"
        for split, schema in recorded.items()
        for line in differences(schema, opened.schemas.get(split, {}), "in the checkpoint", "now").values()
    ]
    if changes:
        log.warning(f"The data is not read as it was for this run:{indented(changes)}")


def describe_run(run: ResolvedRun, task: Task, loader: TrainLoader, teacher: dict[str, Any]) -> dict[str, Any]:
    """Return what every checkpoint records of its run. `teacher` is the teacher's identity, or empty without one."""
    return _describe_model_and_data(run) | {
        "plan": loader.describe_plan(),
        "rendered_by": loader.rendered_by,
        "teacher": teacher,
        "compares_samples": task.compares_samples,
    }


def describe_probe(run: ResolvedRun, penalty: float, images: int) -> dict[str, Any]:
    assert run.train_set is not None
    return _describe_model_and_data(run) | {
        "plan": {"training images": describe_images(run.train_set)},
        "probe": {"penalty": penalty, "images": images},
    }


def _describe_model_and_data(run: ResolvedRun) -> dict[str, Any]:
    assert run.train_set is not None
    records = [record_split(run.train_set, run.val_set), *run.history]
    return {
        "config": dump_config(run.config),
        "resolved": run.describe(),
        "classes": run.classes,
        "splits": [record.describe() for record in {each.digest: each for each in records}.values()],
        **({"reading": run.legacy_rules} if run.legacy_rules else {}),
        "val_fingerprint": run.val_set.fingerprint,
        "val_identity": run.val_set.identity,
        **({"embedding_width": run.embedding_width} if run.embedding_width else {}),
    }
