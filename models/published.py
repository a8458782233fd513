"""What timm and transformers publish beside a model's weights: its config.json, its classes and its preprocessing.

The preprocessing of both libraries is described in the terms of timm's `pretrained_cfg`.
"""

import functools
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import timm
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors import SafetensorError

from vitkiln.data.labels.class_names import from_label_texts
from vitkiln.data.render.choice import probe_chart
from vitkiln.data.render.frames import EvalCrop, eval_frame, render_frame, resize
from vitkiln.data.shapes import Square
from vitkiln.data.sources.entries import canonical
from vitkiln.models.spec import ModelSpec
from vitkiln.utils.errors import ModelError

PIL_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic", 5: "hamming"}  # By Pillow's numbers.
_LABEL_KINDS = {"multi_label_classification": "multi_label", "regression": "regression"}  # By `problem_type`.


def describe_published(spec: ModelSpec) -> dict[str, Any]:
    """Return the preprocessing and kind of label of a timm or transformers model, without fetching its weights.

    It is empty for a name that timm does not know, which building the model will refuse.
    """
    if spec.type == "transformers":
        return describe_processor(spec.name)
    with suppress(RuntimeError, ValueError, KeyError, AssertionError):
        source, location = timm.models.parse_model_name(spec.name)
        if not source:
            registered = timm.get_pretrained_cfg(spec.name)
            return registered.to_dict() if registered else {}
        if described := read_description(Path(location).absolute() if source == "local-dir" else location):
            return dict(described.get("vitkiln", {})) | timm_pretrained_cfg(described)
    return {}


def read_description(name: str | Path) -> dict[str, Any]:
    """Return the config.json of a folder or a hub id. It is empty if there is none, and loading will say why."""
    with suppress(OSError, ValueError, TypeError):
        file = Path(name, "config.json")
        if not Path(name).exists():
            repository, _, revision = str(name).partition("@")
            file = Path(hf_hub_download(repository, "config.json", revision=revision or None))
        return dict(json.loads(file.read_bytes()))
    return {}


def published_run(spec: ModelSpec) -> dict[str, Any]:
    """Return what one of our exports records of its run, if its folder is the name of the published weights."""
    folder = Path(spec.name.removeprefix("local-dir:"))
    described = read_description(folder) if spec.is_published and folder.is_dir() else {}
    return {"vitkiln": described["vitkiln"], "classes": described.get("label_names")} if "vitkiln" in described else {}


def timm_pretrained_cfg(described: dict[str, Any]) -> dict[str, Any]:
    """Return the `pretrained_cfg` in a config.json. timm's older files are flat, and transformers' may lack it."""
    found = dict(described.get("pretrained_cfg") or described)
    is_wrapped = described.get("model_type") == "timm_wrapper"
    if is_wrapped and "input_size" not in found:
        found = timm.get_pretrained_cfg(described["architecture"]).to_dict() | found  # type: ignore[union-attr]
    names = described.get("label_names") or found.get("label_names") or found.get("labels")
    found["label_names"] = label_names(dict(enumerate(names))) if names and is_wrapped else names
    return found | _kind_of_label(described)


def timm_classes(pretrained_cfg: dict[str, Any]) -> list[str] | None:
    """Return the classes of a timm model, which may give them as a list or by their indices."""
    names = pretrained_cfg.get("label_names")
    return label_names(names) if isinstance(names, dict) else names and list(map(str, names))


def label_names(id2label: dict[Any, Any]) -> list[str] | None:
    """Return the classes in the order of their ids, which may count from 1, or None if they are placeholders."""
    by_id = {int(label): canonical(str(text)) for label, text in id2label.items()}
    if by_id and max(by_id) - min(by_id) >= len(by_id):
        raise ModelError(f"The ids in id2label have gaps, so they cannot be those of a head's {len(by_id)} outputs.")
    texts = [by_id[label] for label in sorted(by_id)]
    return None if all(re.fullmatch(r"LABEL_\d+", text) for text in texts) else from_label_texts(texts)


def _kind_of_label(described: dict[str, Any]) -> dict[str, bool]:
    kind = _LABEL_KINDS.get(described.get("problem_type", ""))
    return {kind: True} if kind else {}


def not_timms(name: str) -> ModelError:
    return ModelError(
        f"{name} is not in timm's format. For a transformers model, name it transformers:{name.partition(':')[2]} "
        "in --cfg or DISTILL.TEACHER."
    )


@contextmanager
def transformers_for(name: str) -> Iterator[Any]:
    """Yield the library, to load the hub id or folder `name` with. Its errors become ours."""
    try:
        import transformers
    except ImportError:
        raise ModelError(
            "MODEL.TYPE transformers needs an extra. In vitkiln's folder, run: pip install '.[transformers]'"
        ) from None
    try:
        yield transformers
    except ModelError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise ModelError(f"MODEL.TRANSFORMERS.NAME: {name} needs code of its own, which is never run.") from None
        raise ModelError(f"MODEL.TRANSFORMERS.NAME: cannot load {name} as a hub id or a folder: {error}") from None


def check_supported(model_type: str, name: str) -> None:
    """Refuse the kinds of transformers model that vitkiln cannot run."""
    if model_type == "timm_wrapper":  # Commands never come here: see `as_timm_if_wrapped`.
        raise ModelError(f"{name} is a model of timm's. Set MODEL.TYPE timm, and name that in MODEL.TIMM.NAME.")
    if model_type.startswith("siglip2"):
        raise ModelError(
            f"MODEL.TRANSFORMERS.NAME: {name} is SigLIP 2 NaFlex, whose kind of input vitkiln does not make for "
            "transformers. Use timm's version of it, such as timm:naflexvit_base_patch16_siglip.v2_webli with "
            "DATA.NAFLEX.ENABLED, or a SigLIP 2 of a fixed size."
        )


def describe_processor(name: str, required: bool = True) -> dict[str, Any]:
    """Return what a transformers model's image processor does, and its kind of label."""
    with transformers_for(name) as transformers:
        # Several steps of a start ask. A folder's processor is measured again only if its files have changed.
        contents = tuple(path.read_bytes() for path in sorted(Path(name).glob("*config.json")))
        try:
            return dict(_describe_processor(transformers, name, contents))
        except OSError:
            if required:
                raise
            return _kind_of_label(read_description(name))


@functools.lru_cache(maxsize=8)
def _describe_processor(transformers: Any, name: str, contents: object) -> dict[str, Any]:
    settings = read_description(name)
    check_supported(settings.get("model_type", ""), name)
    if "preprocessing" in (ours := settings.get("vitkiln") or {}):
        return dict(ours | ours["preprocessing"])
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    described = _describe_resizing(processor) | _describe_colours(processor) | _kind_of_label(settings)
    if not _is_repeated(processor, described):
        described["unrepeatable"] = f"its {type(processor).__name__} does more than resize, crop and normalise"
    return described


def _describe_resizing(processor: Any) -> dict[str, Any]:
    sizes = processor.size or {}
    short = getattr(processor, "resize_short", None) or sizes.get("shortest_edge")
    resized = size = short or sizes.get("height") or 224
    mode = "center" if short else "squash"
    if short and getattr(processor, "crop_pct", None):  # ConvNeXt's rule, which ResNet's processor shares.
        resized, mode = (int(size / processor.crop_pct), mode) if size < 384 else (size, "squash")
    elif getattr(processor, "do_center_crop", False):
        size = processor.crop_size["height"]
    if short and type(processor).__name__.startswith("Levit"):
        resized = int(256 / 224 * short)
    return {
        "input_size": (3, size, size),
        # Rounded down, so that the size divided by it is never just below the resized side.
        "crop_pct": math.floor(1e6 * size / resized) / 1e6,
        "crop_mode": mode,
        "interpolation": PIL_FILTERS.get(processor.resample, "bicubic"),
    }


def _describe_colours(processor: Any) -> dict[str, Any]:
    """Measure the mean and std on plain colours, since a processor may rescale, normalise twice or give BGR."""
    plain = [_run(processor, PIL.Image.new("RGB", (64, 64), colour)) for colour in ("black", "white", "red")]
    black, white, red = (pixels[len(pixels) // 2, pixels.shape[1] // 2] for pixels in plain)
    is_bgr = bool(np.argmax(red - black) == 2)
    order = slice(None, None, -1 if is_bgr else 1)
    mean, std = (-black / (white - black))[order], (1 / (white - black))[order]
    stated = (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", False) else (0.0, 1.0)
    is_as_stated = np.allclose(mean, stated[0], atol=1e-5) and np.allclose(std, stated[1], atol=1e-5)
    if is_as_stated or not (np.all((mean >= 0) & (mean <= 1)) and np.all((std > 0) & (std <= 1))):
        return {"mean": np.ravel(stated[0]).tolist(), "std": np.ravel(stated[1]).tolist(), "bgr": is_bgr}
    return {"mean": mean.round(6).tolist(), "std": std.round(6).tolist(), "bgr": is_bgr}


def _is_repeated(processor: Any, described: dict[str, Any]) -> bool:
    """Return whether we render a test chart as the processor does, within a few grey levels."""
    chart = resize(probe_chart(), 360, 480, "bicubic")
    theirs = _run(processor, PIL.Image.fromarray(chart))[..., :: -1 if described["bgr"] else 1]
    crop = EvalCrop(described["crop_pct"], described["crop_mode"], rounds_down=True)
    square = Square(described["input_size"][1])
    ours = render_frame(eval_frame(chart, chart.shape[:2], square, crop, described["interpolation"]))
    theirs = 255 * (theirs * described["std"] + described["mean"])
    return bool(theirs.shape == ours.shape and np.abs(theirs - ours).mean() <= 4)


def _run(processor: Any, image: PIL.Image.Image) -> NDArray[np.float64]:
    """Return the processed image as `[H, W, C]`."""
    return np.moveaxis(np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0], np.float64), 0, -1)
