"""`MODEL.TYPE: transformers`: a Hugging Face model with timm's interface, and the folder that transformers loads."""

import copy
import inspect
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import is_set
from vitkiln.data.labels.class_names import from_label_texts
from vitkiln.data.render.frames import EvalCrop, render_square, resize
from vitkiln.data.sources.entries import canonical
from vitkiln.data.store.probes import probe_chart
from vitkiln.models.head import head_tensors, layers_with_outputs
from vitkiln.utils.errors import ModelError

log = logging.getLogger("vitkiln")

PIL_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic", 5: "hamming"}  # By Pillow's numbers.
_DROPOUT = {"DROP_PATH_RATE": "drop_path_rate", "DROP_RATE": "hidden_dropout_prob"}
Tensors = dict[str, torch.Tensor]


class HuggingFaceModel(nn.Module):
    """Maps pixels to logits or, without a head, to pooled features. A backbone's head is a linear layer of ours."""

    def __init__(self, network: Any, is_classifier: bool, size: int, name: str = "") -> None:
        super().__init__()
        self.network, self.head = network.eval(), nn.Identity()
        self.is_classifier, self.name = is_classifier, name  # The hub id or folder that it was built from.
        # A ViT takes other sizes than its own only if it is told to.
        towers = (network, getattr(network, "vision_model", network))  # CLIP's classifier hands the argument on.
        resizes = any("interpolate_pos_encoding" in inspect.signature(tower.forward).parameters for tower in towers)
        self.arguments = {"interpolate_pos_encoding": True} if resizes else {}
        self.num_classes: int = network.config.num_labels if is_classifier else 0
        self.label_names = label_names(network.config.id2label) if is_classifier else None
        outputs = self._try_out(size)
        if is_classifier:
            body = set(network.base_model.modules()) if network.base_model is not network else set()
            self.classifier_names = layers_with_outputs(self, self.num_classes, body)[-2 if body else -1 :]
            if not self.classifier_names:
                raise ModelError(f"Cannot find the head of this {type(network).__name__}. Build it with MODEL.FACTORY.")
            self.width = len(self.get_submodule(self.classifier_names[0]).weight[0])  # type: ignore[index]
        else:
            self.classifier_names = ["head"]
            self.width = outputs
        self.train()

    @torch.no_grad()
    def _try_out(self, size: int) -> int:
        """Returns the number of outputs. A model that cannot take this size fails now, and not in the first step."""
        try:
            with torch.random.fork_rng(devices=[]):
                return int(self(torch.zeros(1, 1, size, size)).shape[1])
        except (RuntimeError, ValueError, IndexError) as error:
            own = getattr(getattr(self.network.config, "vision_config", self.network.config), "image_size", size)
            advice = f" It was made for {own}: add --opts DATA.IMG_SIZE {own}" if own != size else ""
            raise ModelError(f"This transformers model fails on images of {size} pixels ({error}).{advice}") from None

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        channels = getattr(self.network.config, "num_channels", 3)
        output = self.network(pixel_values=images.expand(-1, channels, -1, -1), **self.arguments)
        if self.is_classifier:
            logits: torch.Tensor = output.logits
            return logits
        pooled = getattr(output, "pooler_output", None)
        if pooled is None:
            hidden = output.last_hidden_state
            has_class_token = hasattr(getattr(self.network, "embeddings", None), "cls_token")
            pooled = hidden[:, 0] if has_class_token else hidden.mean(1 if hidden.ndim == 3 else (2, 3))
        features: torch.Tensor = self.head(pooled.flatten(1))
        return features

    @property
    def body(self) -> nn.Module:
        """The module whose first output is the last feature map."""
        network = self.network
        body: nn.Module = getattr(network, "vision_model", None) or getattr(network, "base_model", network)
        # DINOv3's `base_model` is only its blocks, without the embeddings and the last norm.
        return network if hasattr(network, "embeddings") else body

    @property
    def patch_size(self) -> Any:
        return getattr(getattr(self.network.config, "vision_config", self.network.config), "patch_size", None)

    @property
    def num_prefix_tokens(self) -> int:
        """Class, distillation and register tokens."""
        kinds = ("cls_token", "class_embedding", "distillation_token", "register_tokens")
        tokens = [value for name, value in self.body.named_parameters() if name.endswith(kinds)]
        return sum(value.numel() // value.shape[-1] for value in tokens)

    def get_classifier(self) -> nn.Module:
        return self.get_submodule(self.classifier_names[0])

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        for name in self.classifier_names:
            self.set_submodule(name, nn.Linear(self.width, num_classes) if num_classes else nn.Identity())

    def no_weight_decay_keywords(self) -> set[str]:
        return {"position_embedding", "_token", "relative_position_bias_table", "logit_scale", "class_embedding"}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        if not self.network.supports_gradient_checkpointing:
            raise NotImplementedError
        self.network.gradient_checkpointing_enable({"use_reentrant": False})

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """For layer decay: a parameter's depth is the number of blocks that have begun up to it."""
        blocks: set[str] = set()
        depths = {}
        # Swin's `layers` are its stages, which hold the blocks. Their downsampling belongs to the block before it.
        within_stages = r"\b(?:\.blocks\.\d+|(?!\.downsample))"
        for name, _ in self.named_parameters():
            blocks.update(re.findall(rf"^.*?\.(?:layers?|blocks?)\.\d+{within_stages}", name))
            depths[name] = len(blocks) + name.startswith(tuple(self.classifier_names))
        return depths.__getitem__


def create_huggingface(config: CfgNode, pretrained: bool) -> HuggingFaceModel:
    """The model with the head that it was published with, if any."""
    described = _read_config(name := config.MODEL.TRANSFORMERS.NAME)
    _set_dropout(getattr(described, "vision_config", described), config)
    network = _network(name, described, pretrained)
    return HuggingFaceModel(network, _is_classifier(described), config.DATA.IMG_SIZE, name)


def read_pretrained(name: str) -> tuple[Tensors, list[str] | None]:
    """The tensors of a hub id or folder as a `HuggingFaceModel` names them, and its classes."""
    described = _read_config(name)
    classes = label_names(described.id2label) if _is_classifier(described) else None
    return _network(name, described, pretrained=True).state_dict(prefix="network."), classes


def _read_config(name: str) -> Any:
    with _loading(name):
        described = import_transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)
    _refuse_unsupported(described.model_type, name)
    if hasattr(described, "mask_ratio"):
        described.mask_ratio = 0.0  # MAE would hide most patches at random, in evaluation too.
    return described


def _is_classifier(described: Any) -> bool:
    return any("ForImageClassification" in kind for kind in described.architectures or ())


def _network(name: str, described: Any, pretrained: bool) -> Any:
    transformers, is_classifier = import_transformers(), _is_classifier(described)
    with _loading(name):
        auto = transformers.AutoModelForImageClassification if is_classifier else transformers.AutoModel
        options = {"dtype": torch.float32, "trust_remote_code": False}
        if pretrained:
            network, report = auto.from_pretrained(name, config=described, output_loading_info=True, **options)
            if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.dense")):
                raise ModelError(f"MODEL.TRANSFORMERS.NAME: the weights of {name} lack {missing[0]}.")
        else:
            network = auto.from_config(described, **options)
    if not is_classifier:
        network = as_backbone(network)
    if "pixel_values" not in inspect.signature(network.forward).parameters:
        raise ModelError(f"MODEL.TRANSFORMERS.NAME: {name} is no image classifier or backbone.")
    if pretrained and (processor := describe_processor(name, required=False)).get("bgr"):
        _take_rgb(network.eval(), processor["input_size"], name)
    return network


@torch.no_grad()
def _take_rgb(network: Any, input_size: tuple[int, ...], name: str) -> None:
    """Reverses the first convolution's channels. Checkpoints and exports of a model for BGR then need nothing more."""
    images = torch.rand(1, *input_size, generator=torch.Generator().manual_seed(0))
    expected = network(pixel_values=images.flip(1))[0]
    if first := _first_convolution(network):
        network.get_parameter(first).copy_(network.get_parameter(first).flip(1))
    if (network(pixel_values=images)[0] - expected).abs().max() > 1e-3 * expected.abs().max():
        raise ModelError(f"{name} takes its channels as BGR, and has no first convolution that could take RGB instead.")


def _first_convolution(network: Any) -> str:
    """The name of its weight, or nothing."""
    layers = network.named_modules()
    return next(
        (f"{name}.weight" for name, each in layers if isinstance(each, nn.Conv2d) and each.in_channels == 3), ""
    )


def from_bare_state_dict(tensors: Tensors, model: HuggingFaceModel) -> Tensors:
    """Those that transformers' own model has saved, which took its pixels from the model's processor."""
    first = _first_convolution(model.network)
    if first in tensors and describe_processor(model.name, required=False).get("bgr"):
        tensors = tensors | {first: tensors[first].flip(1)}
    return {f"network.{name}": value for name, value in tensors.items()}


def as_backbone(network: Any) -> Any:
    network = getattr(network, "vision_model", network)
    if hasattr(getattr(network, "pooler", None), "dense"):
        # Most ViTs are published with this layer untrained. Their class token is the summary.
        network.pooler = None
    return network


def _refuse_unsupported(model_type: str, name: str) -> None:
    if model_type == "timm_wrapper":  # Commands never come here: see `as_timm_if_wrapped`.
        raise ModelError(f"{name} is a model of timm's. Set MODEL.TYPE timm, and name that in MODEL.TIMM.NAME.")
    if model_type.startswith("siglip2"):
        raise ModelError(
            f"MODEL.TRANSFORMERS.NAME: {name} is SigLIP 2 NaFlex, whose kind of input vitkiln does not make for "
            "transformers. Use timm's version of it, such as timm:naflexvit_base_patch16_siglip.v2_webli with "
            "DATA.NAFLEX.ENABLED, or a SigLIP 2 of a fixed size."
        )


def describe_processor(name: str, required: bool = True) -> dict[str, Any]:
    """The model's image processor and kind of label, in the terms of timm's `pretrained_cfg` and of our exports."""
    transformers = import_transformers()
    with _loading(name):
        settings = transformers.PretrainedConfig.get_config_dict(name)[0]
        _refuse_unsupported(settings.get("model_type", ""), name)
        if (ours := settings.get("vitkiln") or {}) and "preprocessing" in ours:
            return dict(ours | ours["preprocessing"])
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        except OSError:
            if required:
                raise
            return kind_of_label(settings)
        described = _describe_resizing(processor) | _describe_colours(processor) | kind_of_label(settings)
        if not _is_repeated(processor, described):
            described["unrepeatable"] = f"its {type(processor).__name__} does more than resize, crop and normalise"
    return described


def kind_of_label(settings: dict[str, Any]) -> dict[str, bool]:
    """From the `problem_type` in a config.json."""
    kinds = {"multi_label_classification": "multi_label", "regression": "regression"}
    return {kinds[problem]: True} if (problem := settings.get("problem_type")) in kinds else {}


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
    """Measured on plain colours, since a processor may also rescale, normalise twice or turn RGB into BGR."""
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
    """Whether we render a test chart as the processor does, within a few grey levels."""
    chart = resize(probe_chart(), 360, 480, "bicubic")
    theirs = _run(processor, PIL.Image.fromarray(chart))[..., :: -1 if described["bgr"] else 1]
    crop = EvalCrop(described["crop_pct"], described["crop_mode"], rounds_down=True)
    ours = render_square(chart, described["input_size"][1], described["interpolation"], crop)
    theirs = 255 * (theirs * described["std"] + described["mean"])
    return bool(theirs.shape == ours.shape and np.abs(theirs - ours).mean() <= 4)


def _run(processor: Any, image: PIL.Image.Image) -> NDArray[np.float64]:
    """`[H, W, C]`."""
    return np.moveaxis(np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0], np.float64), 0, -1)


def _set_dropout(described: Any, config: CfgNode) -> None:
    for key, attribute in _DROPOUT.items():
        if hasattr(described, attribute):
            setattr(described, attribute, config.MODEL[key])
        elif config.MODEL[key] and is_set(config, f"MODEL.{key}"):
            log.warning(f"MODEL.{key} does nothing for {config.MODEL.TRANSFORMERS.NAME}, which has no such option.")


def label_names(id2label: dict[Any, Any]) -> list[str] | None:
    """The head's rows are in the order of the ids, which some people count from 1."""
    by_id = {int(label): canonical(str(text)) for label, text in id2label.items()}
    if by_id and max(by_id) - min(by_id) >= len(by_id):
        raise ModelError(f"The ids in id2label have gaps, so they cannot be those of a head's {len(by_id)} outputs.")
    texts = [by_id[label] for label in sorted(by_id)]
    return None if all(re.fullmatch(r"LABEL_\d+", text) for text in texts) else from_label_texts(texts)


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ModelError(
            "MODEL.TYPE transformers needs an extra. In vitkiln's folder, run: pip install '.[transformers]'"
        ) from None
    return transformers


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise ModelError(f"MODEL.TRANSFORMERS.NAME: {name} needs code of its own, which is never run.") from None
        raise ModelError(f"MODEL.TRANSFORMERS.NAME: cannot load {name} as a hub id or a folder: {error}") from None


def as_classifier(model: HuggingFaceModel, size: int) -> HuggingFaceModel:
    """transformers' own classifier, from a backbone with our linear head. The caller must check that they agree."""
    if model.is_classifier or not model.num_classes:
        return model
    described = copy.deepcopy(model.network.config)
    described.num_labels = model.num_classes
    network = import_transformers().AutoModelForImageClassification.from_config(described)
    network.base_model.load_state_dict(model.network.state_dict(), strict=False)
    classifier, head = HuggingFaceModel(network, True, size), model.state_dict()
    for name in head_tensors(classifier, model.num_classes):
        # DINOv2's classifier also takes the mean of the patches, after the class token. That gets no weight.
        target, source = classifier.state_dict()[name].zero_(), head[f"head.{name.rpartition('.')[2]}"]
        target[..., : source.shape[-1]] = source
    return classifier.eval()


def for_backbone(tensors: Tensors, model: HuggingFaceModel) -> Tensors:
    """Undoes `as_classifier`, if `model` is a backbone and the tensors are a classifier's."""
    prefix = f"network.{model.network.base_model_prefix}."
    head = [name for name in tensors if name.startswith("network.classifier.")]
    if model.is_classifier or not head:
        return tensors
    body = {name.replace(prefix, "network.", 1): value for name, value in tensors.items() if name not in head}
    ours = {f"head.{name.rpartition('.')[2]}": tensors[name] for name in head}
    if tensors[head[0]].ndim == 2 and ours["head.weight"][:, model.width :].any():
        return tensors
    return body | ours | {"head.weight": ours["head.weight"][:, : model.width]}


def write_folder(
    model: HuggingFaceModel, folder: Path, classes: list[str] | None, problem: str, entry: dict[str, Any]
) -> Callable[[Any], torch.Tensor]:
    """`entry` is ours, with the `preprocessing` in timm's terms. Returns the model as transformers loads it again."""
    transformers, network = import_transformers(), model.network
    if model.num_classes:
        names = classes or [f"LABEL_{label}" for label in range(model.num_classes)]
        network.config.id2label = dict(enumerate(names))
        network.config.label2id = {name: label for label, name in enumerate(names)}
        network.config.problem_type = problem if model.num_classes > 1 or problem == "regression" else None
    network.config.vitkiln, network.config.label_names = entry, classes
    network.save_pretrained(folder)
    transformers.BitImageProcessor(**_processor_arguments(entry["preprocessing"])).save_pretrained(folder)
    return read_folder(folder).eval()


def _processor_arguments(preprocessing: dict[str, Any]) -> dict[str, Any]:
    """BiT's processor has every option that a resize and a centre crop need."""
    size = preprocessing["input_size"][-1]
    resized = math.floor(size / preprocessing["crop_pct"])
    return {
        "size": {"height": resized, "width": resized}
        if preprocessing["crop_mode"] == "squash"
        else {"shortest_edge": resized},
        "crop_size": {"height": size, "width": size},
        "resample": next(number for number, name in PIL_FILTERS.items() if name == preprocessing["interpolation"]),
        "image_mean": (list(preprocessing["mean"]) * 3)[:3],
        "image_std": (list(preprocessing["std"]) * 3)[:3],
    }


def read_folder(folder: Path) -> HuggingFaceModel:
    """Only transformers knows how the names in its files become those of its modules."""
    described = _read_config(str(folder))
    size = described.vitkiln["preprocessing"]["input_size"][-1]
    return HuggingFaceModel(_network(str(folder), described, pretrained=True), _is_classifier(described), size)
