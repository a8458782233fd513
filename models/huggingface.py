"""`MODEL.TYPE: transformers`: a Hugging Face model behind timm's interface."""

import copy
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vitkiln.models.heads import head_tensors, layers_with_outputs
from vitkiln.models.published import check_supported, describe_processor, label_names, transformers_for
from vitkiln.models.spec import ModelSpec
from vitkiln.utils.errors import ModelError
from vitkiln.utils.log import log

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
        """Return the number of outputs. A model that cannot take this size fails now, and not in the first step."""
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
        """Return each parameter's depth for layer decay: the number of blocks that have begun up to it."""
        blocks: set[str] = set()
        depths = {}
        # Swin's `layers` are its stages, which hold the blocks. Their downsampling belongs to the block before it.
        within_stages = r"\b(?:\.blocks\.\d+|(?!\.downsample))"
        for name, _ in self.named_parameters():
            blocks.update(re.findall(rf"^.*?\.(?:layers?|blocks?)\.\d+{within_stages}", name))
            depths[name] = len(blocks) + name.startswith(tuple(self.classifier_names))
        return depths.__getitem__


def create_huggingface(spec: ModelSpec, pretrained: bool) -> HuggingFaceModel:
    """Return the model with the head that it was published with, if any."""
    rates = {
        "MODEL.DROP_PATH_RATE": ("drop_path_rate", spec.drop_path_rate),
        "MODEL.DROP_RATE": ("hidden_dropout_prob", spec.drop_rate),
    }
    settings = _read_settings(spec.name)
    vision = getattr(settings, "vision_config", settings)
    for key, (attribute, rate) in rates.items():
        if hasattr(vision, attribute):
            setattr(vision, attribute, rate)
        elif rate:
            log.warning(f"{key} does nothing for {spec.name}, which has no such option.")
    return HuggingFaceModel(_network(spec.name, settings, pretrained), _is_classifier(settings), spec.size, spec.name)


def load_huggingface(name: str, size: int) -> HuggingFaceModel:
    """Return a hub id or folder as transformers loads it."""
    settings = _read_settings(name)
    return HuggingFaceModel(_network(name, settings, pretrained=True), _is_classifier(settings), size, name)


def read_pretrained(name: str) -> tuple[Tensors, list[str] | None]:
    """Return the tensors of a hub id or folder as a `HuggingFaceModel` names them, and its classes."""
    settings = _read_settings(name)
    classes = label_names(settings.id2label) if _is_classifier(settings) else None
    return _network(name, settings, pretrained=True).state_dict(prefix="network."), classes


def _read_settings(name: str) -> Any:
    with transformers_for(name) as transformers:
        settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    check_supported(settings.model_type, name)
    if hasattr(settings, "mask_ratio"):
        settings.mask_ratio = 0.0  # MAE would hide most patches at random, in evaluation too.
    return settings


def _is_classifier(settings: Any) -> bool:
    return any("ForImageClassification" in kind for kind in settings.architectures or ())


def _network(name: str, settings: Any, pretrained: bool) -> Any:
    with transformers_for(name) as transformers:
        auto = transformers.AutoModelForImageClassification if _is_classifier(settings) else transformers.AutoModel
        options = {"dtype": torch.float32, "trust_remote_code": False}
        if pretrained:
            network, report = auto.from_pretrained(name, config=settings, output_loading_info=True, **options)
            if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.dense")):
                raise ModelError(f"MODEL.TRANSFORMERS.NAME: the weights of {name} lack {missing[0]}.")
        else:
            network = auto.from_config(settings, **options)
    if not _is_classifier(settings):
        network = getattr(network, "vision_model", network)
        if hasattr(getattr(network, "pooler", None), "dense"):
            network.pooler = None  # Most ViTs are published with it untrained. Their class token is the summary.
    if "pixel_values" not in inspect.signature(network.forward).parameters:
        raise ModelError(f"MODEL.TRANSFORMERS.NAME: {name} is no image classifier or backbone.")
    if pretrained and (processor := describe_processor(name, required=False)).get("bgr"):
        _take_rgb(network.eval(), processor["input_size"], name)
    return network


@torch.no_grad()
def _take_rgb(network: Any, input_size: tuple[int, ...], name: str) -> None:
    """Reverse the first convolution's channels. Checkpoints and exports of a model for BGR then need nothing more."""
    images = torch.rand(1, *input_size, generator=torch.Generator().manual_seed(0))
    expected = network(pixel_values=images.flip(1))[0]
    if first := _first_convolution(network):
        network.get_parameter(first).copy_(network.get_parameter(first).flip(1))
    if (network(pixel_values=images)[0] - expected).abs().max() > 1e-3 * expected.abs().max():
        raise ModelError(f"{name} takes its channels as BGR, and has no first convolution that could take RGB instead.")


def _first_convolution(network: Any) -> str:
    """Return the name of its weight, or nothing."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d) and layer.in_channels == 3:
            return f"{name}.weight"
    return ""


def as_classifier(model: HuggingFaceModel, size: int) -> HuggingFaceModel:
    """Return transformers' own classifier for a backbone with our head. The caller must check that they agree."""
    if model.is_classifier or not model.num_classes:
        return model
    settings = copy.deepcopy(model.network.config)
    settings.num_labels = model.num_classes
    with transformers_for(model.name) as transformers:
        network = transformers.AutoModelForImageClassification.from_config(settings)
    network.base_model.load_state_dict(model.network.state_dict(), strict=False)
    classifier, ours = HuggingFaceModel(network, True, size), model.head.state_dict()
    for name in head_tensors(classifier, model.num_classes):
        # DINOv2's classifier also takes the mean of the patches, after the class token. That gets no weight.
        target, source = classifier.state_dict()[name].zero_(), ours[name.rpartition(".")[2]]
        target[..., : source.shape[-1]] = source
    return classifier.eval()


def to_huggingface_names(tensors: Tensors, model: HuggingFaceModel) -> Tensors:
    """Rename a bare state dict of transformers' for `model`. If that is a backbone, also undo `as_classifier`."""
    if not any(name.startswith("network.") for name in tensors):
        first = _first_convolution(model.network)
        if first in tensors and describe_processor(model.name, required=False).get("bgr"):
            tensors = tensors | {first: tensors[first].flip(1)}  # They were trained on that processor's pixels.
        tensors = {f"network.{name}": value for name, value in tensors.items()}

    theirs = [name for name in tensors if name.startswith("network.classifier.")]
    if model.is_classifier or not theirs:
        return tensors
    head = {f"head.{name.rpartition('.')[2]}": tensors[name] for name in theirs}
    if tensors[theirs[0]].ndim == 2 and head["head.weight"][:, model.width :].any():
        return tensors  # That classifier uses features which our head does not get.
    head["head.weight"] = head["head.weight"][:, : model.width]
    prefix = f"network.{model.network.base_model_prefix}."
    return {name.replace(prefix, "network.", 1): value for name, value in tensors.items() if name not in theirs} | head
