"""The names and shapes that a model's weights must have, found by building it without memory.

transformers holds some tensors in another form than its checkpoints do: it fuses experts, and moves a vision model's
parts. Every engine loads the checkpoint's form, so that is the one that is sent.
"""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from rollyard.errors import Refused


def has_vision(config: Any) -> bool:
    known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return known and bool(getattr(config, "vision_config", None))


def model_class(config: Any) -> Any:
    return transformers.AutoModelForImageTextToText if has_vision(config) else transformers.AutoModelForCausalLM


class _NoCopies(TorchFunctionMode):
    """Makes a conversion that splits or transposes a tensor return views of it."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.contiguous, torch.Tensor.clone, torch.clone):
            return args[0]
        return func(*args, **(kwargs or {}))


class ModelSchema:
    """Relates the names that a model's tensors have in the module to their stored names, those in a checkpoint."""

    def __init__(self, config: Any, name: str, kind: Any = None, trust_remote_code: bool = False) -> None:
        self.config, self.name = config, name
        config = copy.deepcopy(config)
        for part in (config, config.get_text_config()):
            part._attn_implementation = None
        with torch.device("meta"):
            build = kind._from_config if kind else model_class(config).from_config
            # Any other dtype would become the default of every thread meanwhile.
            options = {"dtype": torch.get_default_dtype()} | ({} if kind else {"trust_remote_code": trust_remote_code})
            self._model = model = build(config, **options)
        state = model.state_dict(keep_vars=True)
        first_names: dict[int, str] = {}
        self.module_shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        originals = {name: first_names.setdefault(id(tensor), name) for name, tensor in state.items()}
        meta_tensors = {name: torch.empty(shape, device="meta") for name, shape in self.module_shapes.items()}
        stored = self.stored_form(meta_tensors)
        self.stored_shapes = {name: tuple(tensor.shape) for name, tensor in stored.items()}
        owners = {id(tensor): name for name, tensor in meta_tensors.items()}
        # From module name to stored name, for the tensors that are neither split nor fused.
        self.renames = {owners[id(tensor)]: name for name, tensor in stored.items() if id(tensor) in owners}
        # From a tied tensor's stored name to that of the original.
        self.ties = {self.renames[n]: self.renames[o] for n, o in originals.items() if n != o and n in self.renames}
        buffers = {self.renames.get(name) for name, _ in model.named_buffers()}
        self.required = self.stored_shapes.keys() - self.ties.keys() - buffers
        self._ignored = ["rotary_emb.inv_freq", *(model._keys_to_ignore_on_load_unexpected or ())]

    def stored_form(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with _NoCopies():
            return revert_weight_conversion(self._model, dict(tensors))  # type: ignore[no-any-return]

    def resolve_name(self, name: str) -> str | None:
        """Return the model's name for a tensor, if it has one. Old checkpoints leave out the base model's prefix."""
        candidates = (name, f"{self._model.base_model_prefix}.{name}")
        return next((each for each in candidates if each in self.module_shapes or each in self.stored_shapes), None)

    def ignores(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self._ignored)

    def views(self, model: Any) -> dict[str, torch.Tensor]:
        """Return, for each stored name, the view of a live model's memory that holds it."""
        state = model.state_dict()
        storages = {tensor.untyped_storage().data_ptr() for tensor in state.values()}
        views = self.stored_form(state)
        if copies := [name for name, view in views.items() if view.untyped_storage().data_ptr() not in storages]:
            raise Refused(f"cannot change {copies[0]} in place, as transformers splits it into several tensors")
        return views
