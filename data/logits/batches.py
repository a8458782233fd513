"""Training batches together with what a store holds, or needs, for them."""

from typing import Any

import numpy as np

from ..collate import Look, TrainBatches
from ..sampler import Work
from .records import image_check
from .store import LogitStore


class StoreBatches(TrainBatches):
    """Renders a store's views. Adds its outputs as `teacher_top` or, for `saving` them, the `image_checks`."""

    def __init__(self, store: LogitStore, look: Look, bad_budget: int = 0, saving: bool = False) -> None:
        super().__init__(store.dataset, look, store.recipe, bad_budget)
        self.store, self.saving = store, saving

    def render(self, work: Work) -> dict[str, Any]:
        encoded = [self.dataset.read_or_empty(index) for index in work.ids]
        checks = [image_check(each) for each in encoded]
        if self.saving:
            return self.render_encoded(work, encoded) | {"image_checks": np.array(checks)}
        top = self.store.read(work.epoch, work.positions, work.ids, checks)
        return self.render_encoded(work, encoded) | {"teacher_top": top}
