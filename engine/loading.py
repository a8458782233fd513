"""`load`: a `Predictor` from weights alone."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from vitkiln.config import get_config
from vitkiln.data.loading.prefetch import default_device
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.log import library_logging, log
from vitkiln.utils.messages import code_not_given
from vitkiln.utils.storage.places import begin_session, local_weights

from .checkpoint.files import BEST
from .checkpoint.state import is_by_ema
from .inference import load_trained
from .predictor import Predictor
from .weights_config import config_of_weights


def load(
    weights: str | Path, opts: Sequence[Any] | Mapping[str, Any] | None = None, *, cfg: str | Path | None = None
) -> Predictor:
    """`weights` is a checkpoint, a run's folder, an export, a name in timm, `timm:NAME` or `transformers:NAME`.

    `opts` (KEY, VALUE, KEY, VALUE, ...) win over what the weights record. Weights that do not describe their model,
    such as a bare state dict, need its `cfg` file. A run's folder stands for the weights that set its best score.
    """
    # Spawned workers would import the caller's script again.
    given = [word for pair in opts.items() for word in pair] if isinstance(opts, Mapping) else opts or ()
    begin_session(None)
    weights = local_weights(weights)
    args = Namespace(cfg=cfg, resume=str(weights), opts=["DATA.START_METHOD", "default", *given])
    with library_logging():
        reader = WeightsReader()
        if (best := Path(weights, BEST).expanduser()).is_file():
            args.resume = str(best)
            args.opts[:0] = ["TEST.USE_EMA", True] if is_by_ema(reader.read(best).contents) else []
        config, withheld = (get_config(args), {}) if cfg else config_of_weights(args, reader)
        if task := withheld.get("TRAIN.TASK"):
            log.warning(f"`evaluate` will give the usual metrics. {code_not_given(args.resume, {'TRAIN.TASK': task})}")
        device = torch.device("cpu") if config.ONLY_CPU else default_device()
        return Predictor(load_trained(config, device, reader, also_ema=True), device)
