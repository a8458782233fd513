"""Patch features in about a kilobyte a view: a sample of the tokens, each as principal components of four bits."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from vitkiln.data.store.records import RecordFormat, Records, record_type
from vitkiln.utils.errors import DataError
from vitkiln.utils.random import KeyedRng

PROJECTION = "projection.safetensors"
_LEVELS, _LLOYD_STEPS, _PLACE_STEPS = 16, 20, 256


class FeatureMap(NamedTuple):
    """Tokens with their places, so that maps of any size and layout can be compared."""

    tokens: torch.Tensor  # `[B, N, D]`
    places: torch.Tensor  # `[B, N, 2]`: each token's centre, as fractions of the frame's height and width.
    valid: torch.Tensor | None = None  # `[B, N]`: false for NaFlex's padding, which comes last.
    cell: torch.Tensor | None = None  # `[B, 2]`: a token's height and width, likewise. Stored tokens have none.


@dataclass(frozen=True, eq=False)
class Projection:
    """A PCA of a teacher's tokens, with a quantiser for each component.

    Tokens are scaled to length 1 first: the loss is a cosine, and a ViT has a few very long ones.
    """

    mean: torch.Tensor  # `[D]`
    axes: torch.Tensor  # `[components, D]`
    levels: torch.Tensor  # `[components, 16]`, rising: the values that each component is rounded to.

    @classmethod
    def fit(cls, tokens: torch.Tensor, components: int) -> "Projection":
        """Fit it to `[N, D]` tokens."""
        unit = F.normalize(tokens.float(), dim=1)
        centred = unit - unit.mean(0)
        axes = torch.linalg.eigh((centred.T @ centred).double()).eigenvectors.T.flip(0)[:components].float()
        values = (axes @ centred.T).contiguous()
        levels = values.sort().values[:, ((torch.arange(_LEVELS) + 0.5) / _LEVELS * len(unit)).long()]
        for _ in range(_LLOYD_STEPS):  # Each level moves to the mean of the values that are rounded to it.
            levels = levels.scatter_reduce(1, _nearest(levels, values), values, "mean", include_self=False)
        return cls(unit.mean(0), axes.contiguous(), levels.sort().values)

    def components(self, tokens: torch.Tensor) -> torch.Tensor:
        return (F.normalize(tokens.float(), dim=-1) - self.mean) @ self.axes.T

    def quantise(self, tokens: torch.Tensor) -> torch.Tensor:
        """Turn `[..., D]` tokens into `[..., components]` codes below 16."""
        values = self.components(tokens)
        return _nearest(self.levels, values.flatten(0, -2).T.contiguous()).T.reshape(values.shape)

    def values(self, codes: torch.Tensor) -> torch.Tensor:
        return self.levels[torch.arange(len(self.levels), device=codes.device), codes]

    def restore(self, codes: torch.Tensor) -> torch.Tensor:
        return self.values(codes) @ self.axes + self.mean

    def measure(self, tokens: torch.Tensor) -> dict[str, float]:
        """Return how much of these tokens survives."""
        unit, restored = F.normalize(tokens.float(), dim=1), self.restore(self.quantise(tokens))
        variance = (unit - unit.mean(0)).square().sum().clamp(min=1e-12)
        return {
            "variance kept": max(0.0, 1 - float((unit - restored).square().sum() / variance)),
            "cosine": float(F.cosine_similarity(unit, restored).mean()),
        }

    def to_bytes(self) -> bytes:
        return bytes(safetensors.torch.save(vars(self)))


def _nearest(levels: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return torch.searchsorted(((levels[:, 1:] + levels[:, :-1]) / 2).contiguous(), values)


@lru_cache(maxsize=4)
def projection_on(projection: Projection, device: torch.device) -> Projection:
    return Projection(**{name: values.to(device) for name, values in vars(projection).items()})


def projection_hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]


def read_projection(folder: Path, expected_hash: str) -> Projection:
    path = folder / PROJECTION
    if not path.is_file() or projection_hash(contents := path.read_bytes()) != expected_hash:
        raise DataError(
            f"{path} is missing or damaged, so the patches cannot be read. Restore it, or save a new store."
        )
    return Projection(**safetensors.torch.load(contents))


def sample_tokens(features: FeatureMap, count: int, epoch: int, positions: NDArray[np.int64]) -> FeatureMap:
    """Return a keyed sample of each view's tokens. A NaFlex view that has too few gives some twice."""
    batch, most, _ = features.tokens.shape
    sizes = [most] * batch if features.valid is None else features.valid.sum(1).tolist()
    drawn = [
        np.resize(KeyedRng("patches", epoch, position).permutation(size)[:count], count)
        for position, size in zip(positions.tolist(), sizes, strict=True)
    ]
    chosen = torch.from_numpy(np.stack(drawn)).to(features.tokens.device)[..., None]
    return FeatureMap(features.tokens.take_along_dim(chosen, 1), features.places.take_along_dim(chosen, 1))


def patch_record_type(tokens: int, components: int) -> np.dtype[Any]:
    return record_type(("codes", "u1", (tokens, (components + 1) // 2)), ("places", "u1", (tokens, 2)))


class PatchFormat(RecordFormat):
    """A sample of each view's tokens, with two components in a byte."""

    field = "teacher_patches"

    def __init__(self, tokens: int, projection: Projection) -> None:
        self.tokens, self.projection = tokens, projection
        self.dtype = patch_record_type(tokens, len(projection.axes))

    def encode(self, outputs: FeatureMap, epoch: int, positions: NDArray[np.int64], image_checks: Any) -> Records:
        return super().encode(sample_tokens(outputs, self.tokens, epoch, positions), epoch, positions, image_checks)

    def _fill(self, records: Records, outputs: FeatureMap) -> None:
        codes = projection_on(self.projection, outputs.tokens.device).quantise(outputs.tokens)
        codes = F.pad(codes, (0, codes.shape[-1] % 2))
        records["codes"] = (codes[..., ::2] + _LEVELS * codes[..., 1::2]).cpu().numpy()
        records["places"] = (_PLACE_STEPS * outputs.places).clamp(0, _PLACE_STEPS - 1).long().cpu().numpy()

    def decode(self, records: Records) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        return np.array(records["codes"]), np.array(records["places"])

    def expand(self, sent: tuple[torch.Tensor, torch.Tensor]) -> FeatureMap:
        packed, places = sent
        projection = projection_on(self.projection, packed.device)
        codes = torch.stack([packed % _LEVELS, packed // _LEVELS], -1).flatten(2)[..., : len(projection.axes)]
        return FeatureMap(projection.restore(codes.long()), (places + 0.5) / _PLACE_STEPS)


def mean_patch(features: FeatureMap) -> torch.Tensor:
    """Return the `[B, D]` mean of the tokens, each scaled to length 1."""
    unit = F.normalize(features.tokens.float(), dim=2)
    if features.valid is None:
        return unit.mean(1)
    return unit.where(features.valid[..., None], 0).sum(1) / features.valid.sum(1, keepdim=True)
