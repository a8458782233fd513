"""An image tower and a Hugging Face text tower in one embedding space."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from vitkiln.data.loading.parts import Prompts
from vitkiln.models.classes import OpenVocabularyModel
from vitkiln.models.spec import TextSpec
from vitkiln.models.timm_models import exempt_from_decay
from vitkiln.utils.errors import ModelError

_PROMPTS_PER_PASS = 512


class ImageTextModel(OpenVocabularyModel):
    """Given images and texts, it returns both embeddings and the logit scale. Given only images, it classifies them."""

    def __init__(self, image: nn.Module, spec: TextSpec) -> None:
        """`image` is a classifier whose head, of `EMBED_DIM` outputs, serves as the projection."""
        super().__init__()
        self._spec = spec
        self.image, self.text = image, _text_tower(spec.model).requires_grad_(not spec.frozen).eval()
        self.text_projection = nn.Linear(self.text.config.hidden_size, spec.embed_dim)
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        # Batches cut their texts to the longest one. A tower that pools the last position, as SigLIP's does, would then
        # embed a text differently from batch to batch, so it gets its padding back.
        self._pad_id: int | None = None
        if self._depends_on_padding():
            positions = getattr(self.text.config, "max_position_embeddings", spec.max_length)
            if positions < spec.max_length:
                raise ModelError(f"TEXT.MAX_LENGTH is {spec.max_length}, but {spec.model} takes {positions} tokens.")
            self._pad_id = self._tokenise(["any"]).tokenizer.pad_token_id
        self._prompts: torch.Tensor | None = None
        self._class_embeddings: torch.Tensor | None = None

    def _tokenise(self, classes: Sequence[str]) -> Prompts:
        return Prompts(classes, self._spec.tokenizer, self._spec.templates, self._spec.max_length)

    def set_classes(self, classes: Sequence[str]) -> None:
        self.classify_as(torch.from_numpy(self._tokenise(classes).table))

    def classify_as(self, prompts: torch.Tensor) -> None:
        """Set the classes, as token ids and masks: `[2, classes, templates, length]`."""
        longest = int(prompts[1].sum(-1).max())
        self._prompts, self._class_embeddings = prompts[..., :longest].long(), None

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.text.eval()  # The text tower has no dropout, as in CLIP, so that equal texts can share one pass.
        self._class_embeddings = None
        return self

    def no_weight_decay(self) -> set[str]:
        return {f"image.{name}" for name in exempt_from_decay(self.image)}

    def lr_scale_groups(self) -> list[tuple[set[nn.Parameter], float]]:
        """Return sets of parameters, each with the factor on its learning rate."""
        text = set(self.text.parameters())
        return [(set(self.parameters()) - text, 1.0), (text, self._spec.lr_scale)]

    def embed_texts(self, input_ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        if self._pad_id is not None:
            padding = (0, self._spec.max_length - input_ids.shape[1])
            input_ids, mask = F.pad(input_ids, padding, value=self._pad_id), F.pad(mask, padding)
        return F.normalize(self.text_projection(self._pool(input_ids, mask)).float(), dim=1)

    def _pool(self, input_ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        output = self.text(input_ids=input_ids, attention_mask=mask)
        # CLIP's tower pools a text itself. For the others take the mean of the tokens, as sentence-transformers does.
        pooled: torch.Tensor | None = getattr(output, "pooler_output", None)
        if pooled is None:
            pooled = (output.last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return pooled

    @torch.no_grad()
    def _depends_on_padding(self) -> bool:
        ids, mask = torch.tensor([[5, 6, 7, 0, 0]]), torch.tensor([[1, 1, 1, 0, 0]])
        return not torch.allclose(self._pool(ids, mask), self._pool(ids[:, :3], mask[:, :3]), rtol=1e-2, atol=1e-3)

    def forward(self, samples: Any, input_ids: torch.Tensor | None = None, mask: torch.Tensor | None = None) -> Any:
        images, scale = F.normalize(self.image(samples).float(), dim=1), self.log_scale.exp().clamp(max=100)
        if input_ids is not None and mask is not None:
            return images, self.embed_texts(input_ids, mask), scale
        if self._class_embeddings is None:
            self._class_embeddings = self._embed_classes(images.device)
        with torch.autocast(images.device.type, enabled=False):
            return scale * images @ self._class_embeddings.T

    @torch.no_grad()
    def _embed_classes(self, device: torch.device) -> torch.Tensor:
        """Return each class's mean over the templates, as zero-shot CLIP does it."""
        if self._prompts is None:
            raise ModelError("An image-text model needs its classes first: call set_classes with their names.")
        chunks = self._prompts.to(device).flatten(1, 2).split(_PROMPTS_PER_PASS, dim=1)
        embeddings = torch.cat([self.embed_texts(*chunk) for chunk in chunks])
        return F.normalize(embeddings.unflatten(0, self._prompts.shape[1:3]).mean(1), dim=1)


def _text_tower(name: str) -> Any:
    try:
        from transformers import AutoModel
    except ImportError:
        raise ModelError("A text tower needs an extra. In vitkiln's folder, run: pip install '.[text]'") from None
    try:
        model: Any = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ModelError(f"TEXT.MODEL: cannot load {name} as a hub id or a folder: {error}") from None
    tower = getattr(model, "text_model", None) or (model.get_encoder() if model.config.is_encoder_decoder else model)
    if hasattr(tower, "pooler"):
        tower.pooler = None  # BERT's pooler was trained for next-sentence prediction, not to embed a text.
    return tower
