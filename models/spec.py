"""What a config says of its model, as the frozen values that building and loading take."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from yacs.config import CfgNode

from vitkiln.config import CODE_KEYS, config_values, with_values
from vitkiln.data.build import Preprocessing
from vitkiln.data.loading.batch import Samples
from vitkiln.data.shapes import Patches, Shape, frame_size, patch_grid, patch_positions
from vitkiln.data.store.outputs import DistillTargets

# These tell timm where to read and cache weights. They may come from someone else's checkpoint.
_TIMM_LOADING_ARGUMENTS = ("checkpoint_path", "cache_dir", "pretrained_cfg", "pretrained_cfg_overlay")
# Neighbouring pixels then differ about as much as a photo's. On noise of 1, a fine-tuned MobileNetV3 gave logits in the
# hundreds, whose rounding errors failed the comparison with its export.
_NOISE_STD = 0.25


@dataclass(frozen=True)
class TextSpec:
    """The keys under `TEXT`."""

    model: str
    tokenizer: str
    templates: list[str]
    max_length: int
    embed_dim: int
    frozen: bool
    lr_scale: float


@dataclass(frozen=True)
class ModelSpec:
    """Which model to build, for which batches, and from which weights."""

    type: str  # `MODEL.TYPE`, or "factory".
    name: str  # In timm or transformers, or the factory's `module:function`.
    sizes: dict[str, Any]  # The type's own block of keys, such as `MODEL.SWIN`, in lower case.
    arguments: dict[str, Any]  # For `timm.create_model`.
    text: TextSpec | None
    drop_rate: float
    drop_path_rate: float
    uniform_drop_path: bool
    grad_checkpointing: bool

    size: int  # The side that it is built for.
    channels: int
    preprocessing: Preprocessing
    size_schedule: list[float]
    varies_patch_size: bool
    drops_tokens: bool
    fills_sequence: bool

    weights: str  # `MODEL.PRETRAINED`.
    timm_pretrained: bool
    transformers_pretrained: bool
    class_list: str  # A file with the classes of weights that name none.
    class_order_22k: str
    num_outputs: int
    zeroes_new_head: bool

    user_code: dict[str, str]  # The keys that name code. Importing it may register the model with timm.
    factory_config: CfgNode | None  # Only `config_for_factory` reads it.

    @classmethod
    def from_config(cls, config: CfgNode) -> Self:
        model, naflex, values = config.MODEL, config.DATA.NAFLEX, config_values(config)
        library = model.TRANSFORMERS if model.TYPE == "transformers" else model.TIMM
        text = {key.lower(): value for key, value in config.TEXT.items() if key != "ENABLED"}
        return cls(
            type="factory" if model.FACTORY else model.TYPE,
            name=model.FACTORY or library.NAME,
            sizes={key.lower(): value for key, value in model.get(model.TYPE.upper(), {}).items()},
            arguments=dict(model.TIMM.ARGS),
            text=TextSpec(**text) if config.TEXT.ENABLED else None,
            drop_rate=model.DROP_RATE,
            drop_path_rate=model.DROP_PATH_RATE,
            uniform_drop_path=model.DROP_PATH_UNIFORM,
            grad_checkpointing=config.TRAIN.USE_CHECKPOINT,
            size=config.DATA.IMG_SIZE,
            channels=config.DATA.IN_CHANS,
            preprocessing=Preprocessing.from_config(config),
            size_schedule=config.TRAIN.SIZE_SCHEDULE,
            varies_patch_size=bool(naflex.PATCH_SIZE_CHOICES),
            drops_tokens=bool(naflex.TOKEN_DROP),
            fills_sequence=naflex.ENABLED and naflex.FILL,
            weights=model.PRETRAINED,
            timm_pretrained=model.TIMM.PRETRAINED,
            transformers_pretrained=model.TRANSFORMERS.PRETRAINED,
            class_list=model.CLASS_LIST,
            class_order_22k=model.CLASS_ORDER_22K,
            num_outputs=model.NUM_CLASSES,
            # A head that is to be fitted starts from zeros too, which tells the trainer that it is new.
            zeroes_new_head=model.HEAD_INIT != "random" and DistillTargets.from_config(config).learns_classes,
            user_code={key: values[key] for key in CODE_KEYS if values[key]},
            factory_config=config if model.FACTORY else None,
        )

    def config_for_factory(self) -> CfgNode:
        """Return the whole config for a user's `MODEL.FACTORY`, with whatever has been replaced in this spec."""
        values = {
            "MODEL.NUM_CLASSES": self.num_outputs,
            "MODEL.PRETRAINED": self.weights,
            "MODEL.TIMM.ARGS": self.arguments,
            "MODEL.TIMM.PRETRAINED": self.timm_pretrained,
            "MODEL.TRANSFORMERS.PRETRAINED": self.transformers_pretrained,
            "DATA.IMG_SIZE": self.size,
            "TRAIN.SIZE_SCHEDULE": self.size_schedule,
            "TRAIN.USE_CHECKPOINT": self.grad_checkpointing,
            "TEXT.ENABLED": bool(self.text),
        }
        return with_values(self.factory_config, values)

    @property
    def is_published(self) -> bool:
        """Whether it asks for the weights that timm or transformers publishes under its name."""
        return {"timm": self.timm_pretrained, "transformers": self.transformers_pretrained}.get(self.type, False)

    @property
    def published_weights(self) -> str:
        """`timm:NAME` or `transformers:NAME` if it asks for its library's weights, or nothing."""
        return f"{self.type}:{self.name}" if self.is_published else ""

    @property
    def starting_weights(self) -> str:
        """The name of the weights that training starts from, or nothing for random ones."""
        return self.weights or self.published_weights

    def without_weights(self) -> Self:
        arguments = {name: value for name, value in self.arguments.items() if name not in _TIMM_LOADING_ARGUMENTS}
        return replace(self, weights="", timm_pretrained=False, transformers_pretrained=False, arguments=arguments)

    def for_inference(self) -> Self:
        """Return a copy that builds the model for the size at which it will be run."""
        return replace(self, size=self.preprocessing.size, size_schedule=[], grad_checkpointing=False)

    def example(self, count: int, shape: Shape | None = None, device: torch.device | None = None) -> Samples:
        """Return `count` samples of noise, by default in the shape of evaluation. NaFlex ones get different grids."""
        shape, generator = shape or self.preprocessing.shape, torch.Generator().manual_seed(count)

        def noise(*sides: int) -> torch.Tensor:
            return _NOISE_STD * torch.randn(count, *sides, generator=generator)

        if not isinstance(shape, Patches):
            return noise(self.channels, *frame_size(shape, 1)).to(device)
        grids = np.array([patch_grid(0.5 + 0.6 * number, shape.seq_len) for number in range(count)])
        coord, valid = map(torch.from_numpy, patch_positions(grids, shape.seq_len))
        patches = noise(shape.seq_len, shape.patch_size**2 * self.channels)
        return {"patches": patches.to(device), "patch_coord": coord.to(device), "patch_valid": valid.to(device)}
