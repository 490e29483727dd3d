"""A model from either side, as all that it takes to run it a matrix at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from floatx.checkpoint.contents import Contents
from floatx.checkpoint.files.config import converted
from floatx.checkpoint.views import Lazy

from . import tensors
from .blueprint import Blueprint
from .families import MULTIMODAL
from .folder_model import as_folder
from .gguf_model import Amendments, amended_config, blueprint

_IDLE = (
    *("text_config", "vision_config", "attn_implementation", "_attn_implementation"),
    *("return_dict", "output_attentions", "output_hidden_states"),
)
"""Settings that do not bear on the language model's results, and could keep it from running."""


class Outline(NamedTuple):
    model: Blueprint
    config: dict[str, Any]
    """For transformers, of the dense language model alone."""
    tensors: Mapping[str, Lazy]
    """Under GGUF's names, and in its order of rows."""


def outline(checkpoint: Contents, amendments: Amendments) -> Outline:
    entries: Mapping[str, Lazy]
    if checkpoint.is_gguf:
        config, entries = as_folder(checkpoint, amendments).config, checkpoint.entries
        model = Blueprint(config, checkpoint.files[0].path)
    else:
        folder = checkpoint.source.folder
        config, model = amended_config(folder, amendments), blueprint(folder, amendments)
        entries = tensors.to_gguf(model, checkpoint.entries)[0]
    if amendments.config:  # which prevail only in the older spelling
        config = {k: v for k, v in model.config.values.items() if k != "rope_parameters"}
    elif model.is_multimodal:
        config = config | (config.get("text_config") or {})
    config = config | {"model_type": MULTIMODAL.get(config["model_type"], config["model_type"])}
    config = {key: value for key, value in config.items() if value != {} and key not in _IDLE}
    own = {
        "pad_token_id": None,
        "architectures": [model.family.model_class],
        "tie_word_embeddings": "output.weight" not in entries,
    }
    return Outline(model, converted(config, None) | own, entries)
