"""Chooses a back end for the target and for each draft. PyTorch is imported only if chosen."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from draftline import checks
from draftline.backends import machine
from draftline.backends.heads.eagle import Eagle
from draftline.backends.heads.medusa import Medusa
from draftline.backends.model import EagleModel, MedusaModel, Model
from draftline.backends.native.config import read_config
from draftline.backends.native.heads import load_eagle, load_medusa
from draftline.backends.native.loader import WEIGHT_FORMATS, NativeBackend, format_named
from draftline.backends.native.model import NativeModel
from draftline.checkpoint.files import ModelFiles
from draftline.errors import INSTALL_TORCH, ModelError, UnsupportedError, UsageError, one_line
from draftline.logger import log

if TYPE_CHECKING:
    from draftline.backends.torch.loader import TorchBackend

_DTYPES = {"auto": "stored", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_INTEGERS = ("int8", "w8a8", "int4")


def is_module(model: object) -> bool:
    """Whether it is a model that is already loaded."""
    return isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ()))


@dataclass(kw_only=True)
class Backends:
    """The arguments of `LLM` that say how models run."""

    backend: str
    device: Any
    dtype: Any
    weights: str
    draft_weights: str
    threads: int | None
    trust_remote_code: bool

    def __post_init__(self) -> None:
        checks.choice("backend", self.backend, ("auto", "native", "torch"))
        checks.choice("weights", self.weights, WEIGHT_FORMATS)
        checks.choice("draft_weights", self.draft_weights, WEIGHT_FORMATS)
        self.dtype = checks.choice("dtype", str(self.dtype).removeprefix("torch."), _DTYPES)
        self.device = str(self.device)
        if self.threads is not None:
            self.threads = checks.whole("threads", self.threads, 1, 1024)
        if not isinstance(self.trust_remote_code, bool):
            raise UsageError("trust_remote_code must be True or False")
        if self.dtype != "auto" and self.weights != "stored":
            raise UsageError("dtype and weights both set the precision; give only one of them")
        for_torch = {
            "the backend torch": self.backend == "torch",
            f"the dtype {self.dtype}": self.dtype != "auto",
            f"the device {self.device}": self.device not in ("auto", "cpu"),
        }
        for_native = {
            "the backend native": self.backend == "native",
            f"{self.weights} weights": self.weights in _INTEGERS,
        }
        self._for_torch = next((it for it, given in for_torch.items() if given), None)
        self._for_native = next((it for it, given in for_native.items() if given), None)
        if self._for_torch and self._for_native:
            raise UsageError(
                f"{self._for_torch} and {self._for_native} ask for different back ends; drop one"
            )
        self._target: NativeBackend | TorchBackend | None = None

    def open_target(
        self, model: Any, tokenizer: Any
    ) -> tuple[ModelFiles, ModelFiles, Callable[[], Model]]:
        """The target's files, those that hold its tokenizer, and a function that loads it. A model
        that cannot run is refused from its config, before anything else is fetched."""
        if is_module(model):
            return self._adopt(model, tokenizer)
        if tokenizer is not None:
            raise UsageError("tokenizer is for a model that is already loaded; leave it out")
        files = ModelFiles(model)
        if self._for_torch:
            self._target = self._torch_for(f"{self._for_torch} needs PyTorch")
        elif not self._for_native and self.device == "auto" and self._has_gpu():
            self._target = self._torch
        else:
            self._target = self._native_if_it_can(files, self._for_native)
        if not isinstance(self._target, NativeBackend):
            self._target.check(files)
        weights = self.weights if self.dtype == "auto" else _DTYPES[self.dtype]
        return files, self.text_files(files), partial(self._target.load, files, weights)

    def load_draft(self, files: ModelFiles) -> Model:
        """A draft follows its target onto a GPU. On a CPU the native kernels are much quicker."""
        backend = self._target
        if backend is None or isinstance(backend, NativeBackend) or backend.device.type == "cpu":
            backend = self._native_if_it_can(files, None)
        if isinstance(backend, NativeBackend) or self.draft_weights not in _INTEGERS:
            return backend.load(files, self.draft_weights)
        return backend.load(files, _DTYPES[self.dtype])

    def load_int4_copy(self, files: ModelFiles, target: Any) -> Model:
        if isinstance(target, NativeModel):
            return self._native.load(files, "int4")
        if target.network.device.type == "cpu":
            with suppress(ModelError):  # another architecture, or a model with no files
                return self._native.load(files, "int4")
        from draftline.backends.torch.capabilities import adapt
        from draftline.backends.torch.int4 import int4_copy

        return adapt(int4_copy(target.network), files.name)

    def load_eagle(self, name: str, head: Eagle, target: Any) -> EagleModel:
        """A head may share its target's tables, so it runs where the target does."""
        if isinstance(target, NativeModel):
            return load_eagle(self._native, name, head, target, format_named(self.draft_weights))
        from draftline.backends.torch.heads import TorchEagle

        return TorchEagle(head, target.network)

    def load_medusa(self, name: str, head: Medusa, target: Any) -> MedusaModel:
        if isinstance(target, NativeModel):
            return load_medusa(self._native, name, head, target, format_named(self.draft_weights))
        from draftline.backends.torch.heads import TorchMedusa

        return TorchMedusa(head, target.network, target.info)

    def text_files(self, files: ModelFiles) -> ModelFiles:
        """`files`, or if they hold no tokenizer.json, what transformers converts for them."""
        if files.find("tokenizer.json") or not _has_extra():
            return files
        files.raise_if_unreachable()
        from draftline.backends.torch.staging import stage_tokenizer

        return stage_tokenizer(files, self.trust_remote_code)

    def describe(self, target: Model) -> dict[str, Any]:
        assert self._target
        return self._target.describe(target)

    def _adopt(
        self, module: Any, tokenizer: Any
    ) -> tuple[ModelFiles, ModelFiles, Callable[[], Model]]:
        from draftline.backends.torch.capabilities import adapt
        from draftline.backends.torch.staging import stage_module

        if self._for_native or (self.weights, self.dtype, self.device) != (
            "stored",
            "auto",
            "auto",
        ):
            raise UsageError(
                "a model that is already loaded runs on PyTorch as it is; leave out backend, "
                "weights, dtype and device, and convert or move it with .to()"
            )
        files = stage_module(module, tokenizer, self.trust_remote_code)
        model = adapt(module, files.name)
        self.device = str(model.network.device)
        self._target = self._torch
        return files, files, lambda: model

    @cached_property
    def _native(self) -> NativeBackend:
        return NativeBackend(self.threads)

    @cached_property
    def _torch(self) -> "TorchBackend":
        try:
            from draftline.backends.torch.loader import TorchBackend
        except (ImportError, OSError) as error:
            raise ModelError(
                f"cannot import PyTorch ({one_line(error)}); {INSTALL_TORCH}"
            ) from error
        device = "cpu" if isinstance(self._target, NativeBackend) else self.device
        return TorchBackend(device, self.threads, self.trust_remote_code)

    def _torch_for(self, cause: str) -> "TorchBackend":
        if not _has_extra():
            raise ModelError(f"{cause}; {INSTALL_TORCH}")
        return self._torch

    def _native_if_it_can(
        self, files: ModelFiles, asked_by: str | None
    ) -> "NativeBackend | TorchBackend":
        try:
            read_config(files)
            if self.trust_remote_code and "auto_map" in files.config and not asked_by:
                raise UnsupportedError(f"{files.name} comes with code, which needs PyTorch")
            if not asked_by and _has_extra() and files.is_pickled:
                raise UnsupportedError(f"{files.name} has only pickled weights, which need PyTorch")
        except UnsupportedError as error:
            if asked_by:
                raise ModelError(f"{error}, by leaving out {asked_by}") from error
            return self._torch_for(error.cause)
        return self._native

    def _has_gpu(self) -> bool:
        if not machine.may_have_gpu():
            return False
        if not _has_extra():
            log.info("running on the CPU; to use the GPU, %s", INSTALL_TORCH)
            return False
        return self._torch.device.type == "cuda"


def _has_extra() -> bool:
    return all(map(find_spec, ("torch", "transformers", "accelerate")))
