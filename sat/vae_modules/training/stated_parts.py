"""Tell what a config says of the model from what the shipped quick model brings along."""

import hashlib
import json
from functools import cache
from pathlib import Path

from sgm.config import Config
from sgm.config.reading import read_file
from sgm.training.differences import setting
from vae_modules.weights.family import Params

ENCODER, DECODER, REGULARIZER = PARTS = ("encoder_config", "decoder_config", "regularizer_config")
# Of the params in the shipped configs/model.yaml. A copy is still the quick model, and an edited one is not.
_QUICK_DIGEST = "1ed81b40a731c9d4"


def stated_parts(config: Config) -> Params:
    """The networks' and the regulariser's blocks, without what only the quick model says of them.

    `--base configs/*.yaml` brings that model along, also where the user wants only the quick run's recipe.
    """
    section = "model.first_stage_config" if config.get("model.first_stage_config") else "model"
    is_quick = cache(_is_quick_model)

    def is_stated(part: str, key: str) -> bool:
        if not is_quick(config.origin(f"{section}.params.{part}.{key}")):
            return True
        follows_encoder = part == DECODER and key != "target"  # the quick decoder's params are references
        return follows_encoder and is_stated(ENCODER, key)

    parts: Params = {}
    for part in PARTS:
        if block := config.get(f"{section}.params.{part}"):
            params = (block.get("params") or {}).items()
            stated = {name: value for name, value in params if is_stated(part, f"params.{name}")}
            if stated or is_stated(part, "target"):
                parts[part] = {"target": block["target"], "params": stated}
    return parts


def _is_quick_model(origin: str | None) -> bool:
    if origin is None or not Path(origin).is_file():
        return False
    text = json.dumps(setting(read_file(origin), "model.params"), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest().startswith(_QUICK_DIGEST)
