"""The loaders that vitkiln is compared with, on the default recipe or on crops and flips alone."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from timm.data import (
    IMAGENET_DEFAULT_MEAN,
    IMAGENET_DEFAULT_STD,
    FastCollateMixup,
    Mixup,
    NaFlexMixup,
    create_dataset,
    create_loader,
    create_naflex_loader,
    create_transform,
)
from timm.data.random_erasing import RandomErasing
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

AUGMENT: dict[str, Any] = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}


@dataclass(frozen=True)
class Job:
    root: Path
    batch: int
    workers: int
    trains: bool = True
    seq_lens: tuple[int, ...] = ()  # NaFlex, if any.
    device: str = "cpu"
    size: int = 224
    patch: int = 16
    classes: int = 1000
    seed: int = 42
    only_crops_and_flips: bool = False

    @property
    def mixing(self) -> dict[str, Any]:
        return {
            "mixup_alpha": 0.8,
            "cutmix_alpha": 1.0,
            "label_smoothing": 0.1,  # The default of timm's other mixers, but not of its NaFlex one.
            "num_classes": max(self.classes, len(os.listdir(self.root / "train"))),
        }


def timms(job: Job) -> Any:
    """Its `.loader` gives the uint8 batches."""
    dataset = create_dataset("", str(job.root), split="train", is_training=job.trains)
    common: dict[str, Any] = {
        "batch_size": job.batch,
        "num_workers": job.workers,
        "persistent_workers": job.workers > 0,
        "is_training": job.trains,
        "interpolation": "bicubic",
    }
    options: dict[str, Any] = {
        **common,
        "device": torch.device(job.device),
        "pin_memory": job.device != "cpu",
        **(AUGMENT if job.trains else {}),
    }
    if job.only_crops_and_flips:
        return create_loader(dataset, job.size, device=torch.device(job.device), color_jitter=0, **common)
    if job.seq_lens:
        return create_naflex_loader(
            dataset,
            job.patch,
            seed=job.seed,
            train_seq_lens=job.seq_lens,
            mixup_fn=NaFlexMixup(**job.mixing),
            **options,
        )
    return create_loader(
        dataset, (3, job.size, job.size), collate_fn=FastCollateMixup(**job.mixing) if job.trains else None, **options
    )


def swins(job: Job) -> Iterator[Any]:
    """`ImageFolder`, timm's transform in the workers and `Mixup` after them. Swin starts its workers for each epoch."""
    transform = create_transform(224, job.trains, interpolation="bicubic", **(AUGMENT if job.trains else {}))
    mixup = Mixup(**job.mixing)
    for samples, labels in DataLoader(
        ImageFolder(job.root / "train", transform), job.batch, job.trains, num_workers=job.workers, drop_last=True
    ):
        yield mixup(samples, labels) if job.trains else (samples, labels)


def _only_decode(path: str) -> int:
    cv2.setNumThreads(0)
    return int(cv2.imread(path, cv2.IMREAD_COLOR_RGB) is not None)


def decoding_alone(job: Job) -> Any:
    folder = ImageFolder(job.root / "train", loader=_only_decode)
    return DataLoader(folder, job.batch, num_workers=job.workers, persistent_workers=job.workers > 0)


class Dali:
    """NVIDIA DALI on the CPU, with a thread for each worker. It has no Mixup or erasing, so timm's follow it."""

    def __init__(self, job: Job) -> None:
        from nvidia.dali import fn, pipeline_def, types
        from nvidia.dali.auto_aug import rand_augment

        def graph() -> Any:
            files, labels = fn.readers.file(file_root=str(job.root / "train"), random_shuffle=True, name="files")
            images = fn.decoders.image_random_crop(files, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3])
            images = fn.resize(images, size=[224, 224], interp_type=types.INTERP_CUBIC, antialias=True)
            images = fn.flip(images, horizontal=fn.random.coin_flip())
            # It applies each operation that it draws; timm applies half of its two.
            images = rand_augment.rand_augment(images, n=1, m=27, shape=[224, 224], interp_type=types.INTERP_LINEAR)
            mean, std = ([255 * value for value in values] for values in (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
            return fn.crop_mirror_normalize(images, mean=mean, std=std), labels

        build = pipeline_def(enable_conditionals=True)(graph)
        self._pipeline = build(batch_size=job.batch, num_threads=job.workers, device_id=None)
        self._pipeline.build()
        self._steps = self._pipeline.epoch_size("files") // job.batch
        self._mixup, self._erase = Mixup(**job.mixing), RandomErasing(0.25, mode="pixel", device="cpu")

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self._steps):
            images, labels = (torch.from_numpy(output.as_array()) for output in self._pipeline.run())
            yield self._mixup(self._erase(images), labels[:, 0].long())


def ffcvs(job: Job, images: Any, file: Path, normalises: bool = True) -> Any:
    """FFCV's random resized crop, flip and normalisation, from a file of the raw pixels of `images`."""
    from ffcv import DatasetWriter, Loader, fields, transforms
    from ffcv.fields import decoders
    from ffcv.loader import OrderOption

    columns = {"image": fields.RGBImageField(write_mode="raw"), "label": fields.IntField()}
    DatasetWriter(str(file), columns, num_workers=job.workers).from_indexed_dataset(images)
    mean, std = (255 * np.array(values) for values in (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
    image_steps = [
        decoders.RandomResizedCropRGBImageDecoder((job.size, job.size)),
        transforms.RandomHorizontalFlip(),
        *[transforms.NormalizeImage(mean, std, np.float32)] * normalises,
        transforms.ToTensor(),
    ]
    pipelines = {"image": image_steps, "label": [decoders.IntDecoder(), transforms.ToTensor()]}
    return Loader(str(file), job.batch, num_workers=job.workers, order=OrderOption.RANDOM, pipelines=pipelines)
