import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import functional as reference

from helpers.images import picture
from vitkiln.data import DataError, MultiImageCollate, Normalisation, Prefetcher


def sample(number):
    image = Image.fromarray(picture(number, 12, 16))
    return {
        "pil": image,
        "mask": np.array(image.convert("L")),
        "frames": [reference.pil_to_tensor(image), reference.pil_to_tensor(image).flip(2)],
        "label": number,
        "box": np.array([number, 0.5], np.float16),
        "pair": [number, 1],
        "note": {"array": np.zeros(number)},
    }


@pytest.mark.parametrize("workers", [0, 1])
def test_images_are_normalised_labels_keep_their_type_and_the_rest_passes(workers):
    collate = MultiImageCollate(["pil", "mask", "frames"], ["label", "box", "pair"])
    loader = DataLoader([sample(number) for number in range(3)], 3, collate_fn=collate, num_workers=workers)
    ((raw,), fields) = loader, {"pil": None, "mask": Normalisation((0,), (1,)), "frames": None}
    assert (raw["pil"].dtype, raw["mask"].shape, raw["frames"].shape) == (
        torch.uint8,
        (3, 1, 12, 16),
        (3, 2, 3, 12, 16),
    )
    (batch,) = Prefetcher(loader, "cpu", image_fields=fields)
    expected = reference.normalize(reference.to_tensor(sample(2)["pil"]), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close((batch["pil"][2], batch["frames"][2, 1]), (expected, expected.flip(2)))
    torch.testing.assert_close(batch["mask"][2], reference.to_tensor(sample(2)["mask"]))
    assert (batch["label"].dtype, batch["box"].dtype) == (torch.int64, torch.float16)
    assert batch["pair"].tolist() == [[0, 1], [1, 1], [2, 1]]
    assert [(type(note["array"]), len(note["array"])) for note in batch["note"]] == [
        (np.ndarray, count) for count in range(3)
    ]


def test_tuples_and_torchs_own_collate():
    samples = [(torch.full((1, 2, 2), 255, dtype=torch.uint8), 7, "name")] * 2
    for collate in (None, MultiImageCollate([0], [1])):
        ((images, labels, names),) = Prefetcher(DataLoader(samples, 2, collate_fn=collate), "cpu", torch.float16, [0])
        assert (images.dtype, labels.tolist(), list(names)) == (torch.float16, [7, 7], ["name"] * 2)
        assert images.unique().item() == pytest.approx((1 - 0.449) / 0.226, abs=2e-3)


def test_mistakes():
    with pytest.raises(DataError, match="Field 0: the images differ"):
        MultiImageCollate([0])([(picture(0, 4, 4),), (picture(0, 4, 5),)])
    with pytest.raises(DataError, match="no 'left'"):
        MultiImageCollate(["left"])([sample(0)])
    with pytest.raises(DataError, match="not a uint8"):
        list(Prefetcher([(torch.zeros(2, 3, 4, 4),)], "cpu", image_fields=[0]))
