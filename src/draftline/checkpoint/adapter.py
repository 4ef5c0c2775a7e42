"""A PEFT LoRA adapter, merged into its base model's tensors a few rows at a time."""

import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from draftline.checkpoint.config import Config
from draftline.checkpoint.files import ModelFiles
from draftline.checkpoint.identity import WeightFile
from draftline.checkpoint.pickles import as_safetensors
from draftline.checkpoint.safetensors import read_tensors
from draftline.checkpoint.tensors import BLOCK_TYPES, Tensor, Transposed
from draftline.errors import ModelError

CONFIG = "adapter_config.json"
EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"

# Each makes the adapter more than a change to the base model's weights.
_NOT_MERGED = ["alora_invocation_tokens", "layer_replication", "target_parameters", "arrow_config"]
_NOT_MERGED += ["use_qalora", "use_bdlora", "trainable_token_indices"]
# With these, training starts by changing the base model's own weights.
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga", re.IGNORECASE)
_PART = re.compile(r"(.+?)\.(?:base_layer\.|modules_to_save\.)?(lora_.+|weight|bias)")


@dataclass(frozen=True)
class _Merged(Tensor):
    """base + scale * left @ right. With DoRA, each row then has the length `magnitudes`."""

    base: Tensor
    left: Tensor
    right: Tensor
    scale: float
    magnitudes: Tensor | None

    @property
    def precision(self) -> str:
        """A quantised matrix cannot hold the sum without being quantised again."""
        return "F16" if self.base.dtype in BLOCK_TYPES else self.base.precision

    def read(self, first: int = 0, last: int | None = None) -> NDArray[np.generic]:
        left, right = self._factors
        rows = self.base.read_f32(first, last) + left[first:last] @ right
        if self.magnitudes:
            lengths = np.linalg.norm(rows, axis=1)
            rows *= (self.magnitudes.read_f32(first, last) / lengths)[:, None]
        return rows

    @cached_property
    def _factors(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        return self.left.read_f32() * np.float32(self.scale), self.right.read_f32().copy()


class Adapter:
    def __init__(self, files: ModelFiles) -> None:
        self.files, self.name = files, files.name
        self._config = config = Config(self.name, files.read_json(CONFIG), CONFIG)
        if (method := config.get("peft_type", "LORA")) != "LORA":
            raise self._not_merged(f"is of the type {method!r:.60}, and not LoRA")
        if key := next(filter(config.get, _NOT_MERGED), None):
            raise self._not_merged(f"sets {key}")
        if _CHANGES_THE_BASE.match(start := str(config.get("init_lora_weights"))):
            raise self._not_merged(f"was trained on a base that {start!r:.60} had changed")

    @classmethod
    def open(cls, source: str | os.PathLike[str], revision: str | None = None) -> "Adapter":
        return cls(ModelFiles(source, revision=revision, anchor=CONFIG))

    @property
    def base(self) -> tuple[str, str | None]:
        """The model that it was trained on, and its revision."""
        name = self._config.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise ModelError(
                f"{self.name} is a LoRA adapter that names no base model; "
                "give the base as the model, and this with --lora"
            )
        return name, self._config.get("revision")

    @cached_property
    def weights(self) -> WeightFile:
        files = self.files
        if not (path := files.find("adapter_model.safetensors")):
            pickled = files.find("adapter_model.bin") or files.require("adapter_model.safetensors")
            path = as_safetensors(files, pickled)
        return WeightFile.at(path)

    @property
    def vocab_size(self) -> int | None:
        """If it holds a whole table, which may have grown by some tokens."""
        modules = (self._modules.get(name.removesuffix(".weight")) for name in (EMBEDDING, OUTPUT))
        tables = (module["weight"] for module in modules if module and "weight" in module)
        return next((table.shape[0] for table in tables if table.shape), None)

    @property
    def changes_a_table(self) -> bool:
        return any(f"{module}.weight" in (EMBEDDING, OUTPUT) for module in self._modules)

    def merged(self, tensors: dict[str, Tensor], model: str) -> dict[str, Tensor]:
        """`tensors` are those of `model`."""
        merged = dict(tensors)
        for module, parts in self._modules.items():
            parts, weight = dict(parts), f"{module}.weight"
            if weight not in merged:
                raise self._mismatch(model, f"it changes {module!r:.80}, which the model lacks")
            for kind in parts.keys() & {"weight", "bias"}:  # trained whole
                name, tensor = f"{module}.{kind}", parts.pop(kind)
                start = int(name in (EMBEDDING, OUTPUT))
                if name not in merged or merged[name].shape[start:] != tensor.shape[start:]:
                    raise self._mismatch(model, f"{name} has another shape")
                merged[name] = tensor
            if parts:
                merged[weight] = self._merged(module, merged[weight], parts, model)
        return merged

    def _merged(self, module: str, base: Tensor, parts: dict[str, Tensor], model: str) -> Tensor:
        left, right = parts.pop("lora_B.weight", None), parts.pop("lora_A.weight", None)
        magnitudes = parts.pop("lora_magnitude_vector", None) if left else None
        if not left and parts.keys() == {"lora_embedding_A", "lora_embedding_B"}:
            factors = (parts.pop(name) for name in sorted(parts))
            left, right = map(Transposed.of, factors)
        if parts:
            raise self._not_merged(f"holds {min(parts)!r:.60} for {module}")
        rank = right.shape[0] if right and right.shape else 0
        if (
            not (left and right and rank)
            or (left.shape, right.shape) != ((base.shape[0], rank), (rank, *base.shape[1:]))
            or (magnitudes and magnitudes.shape != base.shape[:1])
        ):
            raise self._mismatch(model, f"its factors for {module} have other shapes")
        return _Merged("F32", base.shape, base, left, right, self._scale(module, rank), magnitudes)

    def _scale(self, module: str, rank: int) -> float:
        config, by_module = self._config, self._config.section("alpha_pattern")
        try:
            keys = [key for key in by_module.values if re.fullmatch(rf"(.*\.)?({key})", module)]
        except re.error as error:
            raise config.invalid("alpha_pattern", "patterns for modules' names") from error
        alpha = by_module.number(keys[0]) if keys else config.number("lora_alpha", 8)
        return alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)

    @cached_property
    def _modules(self) -> dict[str, dict[str, Tensor]]:
        """Its tensors, by the module that they change and then by the rest of their names."""
        modules = defaultdict[str, dict[str, Tensor]](dict)
        stored = read_tensors(self.files, [self.weights], prefix="base_model.model.").left
        for name, tensor in stored.items():
            if not (part := _PART.fullmatch(name)) or tensor.dtype not in ("F32", "F16", "BF16"):
                raise self._not_merged(f"holds {name!r:.80}")
            if not part[1].endswith(".original_module"):  # what one trained whole has replaced
                modules[part[1]][part[2].replace("vector.weight", "vector")] = tensor
        if not modules:
            raise self.files.damaged("adapter_model.safetensors", "it holds no tensors")
        return modules

    def _not_merged(self, cause: str) -> ModelError:
        return ModelError(
            f"the adapter {self.name} {cause}, so it is not merged here; use the folder saved "
            "after PEFT's merge_and_unload(), or pass LLM the PEFT model"
        )

    def _mismatch(self, model: str, cause: str) -> ModelError:
        return ModelError(
            f"the adapter {self.name} does not fit {model} ({cause}); use the model that it was "
            f"trained on, {self._config.get('base_model_name_or_path') or 'which it does not name'}"
        )
