"""A sheet of training batches, drawn from the very tensors that the model gets."""

from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw, ImageFont

from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.batch import Batch
from vitkiln.data.loading.loader import TrainLoader
from vitkiln.data.render.canvas import Normalisation
from vitkiln.data.shapes import Patches, frame_size

CELL, CAPTION, GAP, COLUMNS = 200, 30, 6, 8


def draw_sheet(batches: Sequence[Batch], loader: TrainLoader) -> Image.Image:
    """Draw each batch's first images in a row, with their labels and NaFlex grids. A single batch gets two rows."""
    shown = COLUMNS * (2 if len(batches) == 1 else 1)
    rows = [(batch, first) for batch in batches for first in range(0, min(shown, len(batch.ids)), COLUMNS)]
    row_height = CAPTION // 2 + CELL + CAPTION + GAP
    sheet = Image.new("RGB", (COLUMNS * (CELL + GAP) + GAP, len(rows) * row_height + GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for row, (batch, first) in enumerate(rows):
        top = GAP + row * row_height
        if not first:
            pen.text((GAP, top - 2), _title(batch), "navy", font)
        for slot in range(first, min(first + COLUMNS, len(batch.ids))):
            left, bottom = GAP + (slot - first) * (CELL + GAP), top + CAPTION // 2 + CELL
            tile = _tile(batch, slot, loader.batches.input_format.normalisation)
            sheet.paste(tile, (left, bottom - tile.height))
            pen.text((left, bottom), _caption(batch, slot, loader.dataset), "black", font, spacing=1)
    return sheet


def frame_of(batch: Batch, slot: int) -> torch.Tensor:
    """Return one sample as `[H, W, C]`, still normalised."""
    if isinstance(batch.samples, torch.Tensor):
        return batch.samples[slot].permute(1, 2, 0).float().cpu()
    assert isinstance(batch.step.shape, Patches)
    side, (rows, columns) = batch.step.shape.patch_size, (batch.samples["patch_coord"][slot].amax(0) + 1).tolist()
    valid = batch.samples["patch_valid"][slot]
    values = batch.samples["patches"][slot][valid].reshape(int(valid.sum()), side, side, -1)
    patches = values.new_zeros(rows, columns, *values.shape[1:])  # Dropped patches show in the mean colour.
    patches[batch.samples["patch_coord"][slot][valid].unbind(1)] = values
    return patches.transpose(1, 2).reshape(rows * side, columns * side, -1).float().cpu()


def _tile(batch: Batch, slot: int, normalisation: Normalisation) -> Image.Image:
    frame = frame_of(batch, slot) * torch.tensor(normalisation.std) + torch.tensor(normalisation.mean)
    image = Image.fromarray((255 * frame).round().clamp(0, 255).byte().expand(-1, -1, 3).contiguous().numpy())
    zoom = CELL / max(image.size)
    size = (max(1, round(image.width * zoom)), max(1, round(image.height * zoom)))
    tile = image.resize(size, Image.Resampling.NEAREST if zoom > 2 else Image.Resampling.BICUBIC)
    if isinstance(batch.step.shape, Patches):
        pen, side = ImageDraw.Draw(tile, "RGBA"), batch.step.shape.patch_size
        for x in range(side, image.width, side):
            pen.line((x * zoom, 0, x * zoom, tile.height), (255, 255, 255, 70))
        for y in range(side, image.height, side):
            pen.line((0, y * zoom, tile.width, y * zoom), (255, 255, 255, 70))
    return tile


def _title(batch: Batch) -> str:
    shape = batch.step.shape
    if isinstance(shape, Patches):
        kept = f", of which {shape.kept} are kept" if shape.kept else ""
        return f"A batch of {len(batch.ids)} at {shape.seq_len} patches of {shape.patch_size} pixels{kept}"
    return "A batch of {} at {} by {} pixels".format(len(batch.ids), *reversed(frame_size(shape, 1)))


def _caption(batch: Batch, slot: int, dataset: Images) -> str:
    if batch.weights is not None and not batch.weights[slot]:
        return "unreadable"
    if batch.has_label is not None and not batch.has_label[slot]:
        return "(the teacher's label)"
    return dataset.target.caption(batch, slot, dataset.classes)
