"""A teacher's outputs in the classes of the data."""

from torch import nn

from vitkiln.data.datasets.images import Images
from vitkiln.models.classes import check_coverage, in_classes
from vitkiln.utils.log import log

from ..inference import TrainedModel


def in_classes_of(dataset: Images, trained: TrainedModel) -> nn.Module:
    """Images without labels have the classes of the teacher or, in an ensemble, of its first member."""
    present = dataset.present_classes()
    known = trained.classes_for(dataset.classes) if present else trained.output_names
    if known != dataset.classes:
        log.info(f"Mapping the teacher's {len(known)} classes to the data's {len(dataset.classes)} by name")
    advice = "To ignore the data's labels, set DATA.UNLABELLED." if present else ""
    check_coverage(known, present or dataset.classes, advice, dataset.target.may_lack_classes)
    return in_classes(trained.model, known, dataset.classes)
