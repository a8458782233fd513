"""The images on a page. They are embedded in it, so there are only as many as its size and a few seconds allow."""

import base64
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import simplejpeg
import torch
import torch.nn.functional as F

from vitkiln.data.datasets.images import Images, Selection
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.labels.class_names import readable
from vitkiln.data.render.frames import shrunk
from vitkiln.data.shapes import Box, Image, Region
from vitkiln.data.sources.entries import some_of
from vitkiln.engine.inference.heat_maps import paint_heat
from vitkiln.engine.predictor import Predictor
from vitkiln.engine.probe.features import Backbone
from vitkiln.engine.probe.fitting import ids_to_fit
from vitkiln.engine.report.views import Case, Group
from vitkiln.models.onnx import OnnxModel

MOST_BYTES = 12_000_000  # The rest of a page takes up to 2 MB.
_MOST_CASES, _CASES_AT_ONCE, _NEIGHBOURS = 640, 16, 3
_SIDE, _SMALL_SIDE = 176, 72
SECONDS_FOR_DETAILS, SECONDS_FOR_PHOTOS = 12, 20


class Pictures:
    """Thumbnails as data URLs, each kept once. The page knows one by its place in `urls`."""

    def __init__(self) -> None:
        self.urls: list[str] = []
        self.bytes = 0
        self._places: dict[tuple[int, int, int], int] = {}

    def add(self, pixels: Image) -> int:
        encoded = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 72, colorsubsampling="420")
        self.urls.append(f"data:image/jpeg;base64,{base64.b64encode(encoded).decode()}")
        self.bytes += len(self.urls[-1])
        return len(self.urls) - 1

    def of(self, dataset: Images, index: int, side: int = _SIDE) -> int:
        if (key := (id(dataset), index, side)) not in self._places:
            self._places[key] = self.add(_thumbnail(dataset, index, side)[0])
            self.bytes += 3 * len(dataset.name(index)) + 200  # What the page says of it.
        return self._places[key]


def _thumbnail(dataset: Images, index: int, side: int) -> tuple[Image, tuple[int, int]]:
    """Return the image at that longest side, and its original size."""
    sample = dataset.sample(index, lambda aspect: Region(Box(), side * min(1, 1 / aspect), side * min(1, aspect)))
    return shrunk(sample.image, side), sample.size


class Gallery:
    """The cards of a view's images: each with its photo and, for a mistake, its heat map and its nearest images."""

    def __init__(
        self, predictor: Predictor, dataset: Images, open_training: Callable[[], Images | None], pictures: Pictures
    ) -> None:
        self._predictor, self._dataset, self._open_training = predictor, dataset, open_training
        self._pictures = pictures
        self.notes: dict[str, str] = {}  # What is missing, and why.

    def cards_of(self, groups: list[Group]) -> list[list[dict[str, Any]]]:
        """Return each group's cards. All groups get their first before any gets its second."""
        if isinstance(self._dataset, StreamImages):
            self.notes["photos"] = "The images of a stream cannot be fetched again."
            return [[] for _ in groups]
        # The group that is open at first is filled faster.
        turns = [
            (place / (1 if number else 16), case)
            for number, group in enumerate(groups)
            for place, case in enumerate(group.cases)
        ]
        cases = list(dict.fromkeys(case for _, case in sorted(turns, key=lambda turn: turn[0])))[:_MOST_CASES]
        nearest, began, cards = self._nearest([case.id for case in cases if case.explained]), time.monotonic(), {}
        for first in range(0, len(cases), _CASES_AT_ONCE):
            seconds = time.monotonic() - began
            some = sorted(cases[first : first + _CASES_AT_ONCE], key=lambda case: case.id)
            if self._pictures.bytes > MOST_BYTES or seconds > SECONDS_FOR_PHOTOS:
                break
            with self._dataset.fetching([case.id for case in some]):
                for case in some:
                    cards[case] = {
                        "name": self._dataset.name(case.id),
                        "truth": case.truth,
                        "answer": case.answer,
                        "wrong": bool(case.explained),
                    }
                    cards[case]["photo"] = self._pictures.of(self._dataset, case.id)
                mistakes = [case for case in some if case.explained]
                if mistakes and seconds > SECONDS_FOR_DETAILS:
                    self.notes["time"] = (
                        "To save time, some mistakes have no heat map. The command explain draws any image's."
                    )
                elif mistakes:
                    for case, heat in self._heat_maps(mistakes):
                        cards[case]["heat"] = heat
                    for case in mistakes:
                        cards[case]["nearest"] = nearest(case.id)
        return [[cards[case] for case in group.cases if case in cards] for group in groups]

    def _heat_maps(self, cases: list[Case]) -> Iterator[tuple[Case, int]]:
        if "heat" in self.notes:
            return
        images = Selection(self._dataset, np.array([case.id for case in cases]))
        try:
            for row, heat in self._predictor.heat_maps(images, [case.explained for case in cases]):
                photo, size = _thumbnail(images, row, _SIDE)
                yield cases[row], self._pictures.add(paint_heat(photo, heat.on_photo(size, photo.shape[:2])))
        except Exception as error:  # A user's model may fail in any way when asked for gradients.
            self.notes["heat"] = f"There are no heat maps. {error}"

    def _nearest(self, ids: list[int]) -> Callable[[int], list[dict[str, Any]]]:
        """Return a function that gives an image's nearest training images, as far as their features are cached."""
        predictor, backbone = self._predictor, None
        if ids and predictor.trained.classifies and not isinstance(predictor.model, OnnxModel):
            backbone = Backbone(predictor.model, predictor.config, predictor.precision)
        queries = backbone.cached(self._dataset, np.unique(ids)) if backbone else {}
        train = self._open_training() if queries else None
        known = backbone.cached(train, ids_to_fit(train)) if backbone and train and train.labelled else {}
        if not (train and known):
            return lambda _: []
        train_ids, features = list(known), torch.from_numpy(np.stack(list(known.values())))
        centre = features.mean(0)
        features = F.normalize(features - centre)

        def nearest(index: int) -> list[dict[str, Any]]:
            if index not in queries:
                return []
            rows = (
                (features @ (torch.from_numpy(queries[index]) - centre)).topk(min(_NEIGHBOURS, len(features))).indices
            )
            return [
                {
                    "name": train.name(image),
                    "truth": _label_of(train, image),
                    "photo": self._pictures.of(train, image, _SMALL_SIDE),
                }
                for image in (train_ids[row] for row in rows.tolist())
            ]

        return nearest


def _label_of(dataset: Any, index: int) -> str:
    label = dataset.label(index)
    if dataset.target.has_classes:
        return some_of([readable(dataset.classes[each]) for each in dataset.target.classes_in(label)]) or "no tags"
    return some_of([f"{value:.6g}" for value in label])
