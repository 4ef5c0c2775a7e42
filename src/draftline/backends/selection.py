"""Chooses a back end for the target and for each draft. PyTorch is imported only if chosen."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from draftline import checks
from draftline.backends import machine
from draftline.backends.backend import Backend
from draftline.backends.model import Model
from draftline.backends.native.backend import NativeBackend
from draftline.backends.native.layout import WEIGHT_FORMATS
from draftline.backends.native.shared import SharedResources as SharedResources
from draftline.checkpoint.files import split_revision
from draftline.checkpoint.protocol import Checkpoint
from draftline.checkpoint.registry import open_checkpoint
from draftline.errors import ModelError, UnsupportedError, UsageError, one_line
from draftline.extras import INSTALL_TORCH, has_torch_extra, is_module
from draftline.logger import log
from draftline.models.heads.target import TargetShape

if TYPE_CHECKING:
    from draftline.backends.torch.backend import TorchBackend

_DTYPES = {"auto": "stored", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_FOR_BATCHES = "w8a8"
# In int4 a draft's call is at least a fifth quicker than in int8, and it loses up to a point of
# acceptance. With four calls a step, that pays where its 16-bit weights are this share of the
# bytes that the target reads in a pass.
_COSTLY_DRAFT = 0.04
_NATIVE_ONLY = set(WEIGHT_FORMATS) - set(_DTYPES.values())


@dataclass(frozen=True)
class Target:
    checkpoint: Checkpoint
    model: Model
    backend: Backend[Any]
    selector: "BackendSelector"
    """For loading its drafts."""

    @property
    def shape(self) -> TargetShape:
        info = self.model.info
        return TargetShape(info.vocab_size, info.hidden_size, info.layers, self.checkpoint.config)


@dataclass(kw_only=True)
class BackendSelector:
    """The arguments of `LLM` that say how models run."""

    backend: str
    device: Any
    dtype: Any
    weights: str
    draft_weights: str
    threads: int | None
    trust_remote_code: bool
    max_context: int | None
    shared: SharedResources | None

    def __post_init__(self) -> None:
        checks.choice("backend", self.backend, ("auto", "native", "torch"))
        checks.choice("weights", self.weights, WEIGHT_FORMATS)
        checks.choice("draft_weights", self.draft_weights, ("auto", *WEIGHT_FORMATS))
        self.dtype = checks.choice("dtype", str(self.dtype).removeprefix("torch."), _DTYPES)
        self.device = str(self.device)
        if self.threads is not None:
            self.threads = checks.whole("threads", self.threads, 1, 1024)
        if self.max_context is not None:
            self.max_context = checks.whole("max_context", self.max_context, 2)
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
            f"{self.weights} weights": self.weights in _NATIVE_ONLY,
        }
        self._for_torch = next(filter(for_torch.get, for_torch), None)
        self._for_native = next(filter(for_native.get, for_native), None)
        if self._for_torch and self._for_native:
            raise UsageError(
                f"{self._for_torch} and {self._for_native} ask for different back ends; drop one"
            )

    def open(self, source: Any, revision: str | None = None, lora: Any = None) -> Checkpoint:
        return open_checkpoint(
            source, revision=revision, lora=lora, trust_remote_code=self.trust_remote_code
        )

    def load_target(
        self,
        model: Any,
        revision: str | None,
        tokenizer: Any,
        lora: Any = None,
        *,
        fastest: bool = False,
    ) -> Target:
        """With `fastest`, stored floats become the format that is quickest for a large batch."""
        if is_module(model):
            if lora is not None:
                raise UsageError("lora is for a model that is not loaded yet; pass the PEFT model")
            if revision is not None:
                raise UsageError(
                    "revision is for a Hub id, not a model that is already loaded; "
                    "give it to from_pretrained()"
                )
            return self._adopt(model, tokenizer)
        if tokenizer is not None:
            raise UsageError("tokenizer is for a model that is already loaded; leave it out")
        checkpoint = self.open(*split_revision(model, revision), lora)  # its name is the id alone
        self.max_context = self.max_context or checkpoint.modelfile.max_context
        if checkpoint.is_drafter:
            raise ModelError(
                f"{checkpoint.name} is a drafter; give it with --draft, beside its model"
            )
        if checkpoint.is_quantised and self.weights != "stored":
            raise UsageError(
                f"{checkpoint.name} is quantised already, and runs as it is; leave out "
                f"{self.weights} weights, or use another file of the model"
            )
        backend: Backend[Any]
        if checkpoint.is_native_only:
            if self._for_torch:
                raise UsageError(
                    f"{checkpoint.name} is GGUF, which runs on the native back end alone; leave "
                    f"out {self._for_torch}, or use the original safetensors checkpoint"
                )
            backend, cause = self._native_if_it_can(checkpoint, None)
        elif self._for_torch:
            backend, cause = self._torch_for(f"{self._for_torch} needs PyTorch"), None
        elif not self._for_native and self.device == "auto" and self._has_gpu():
            backend, cause = self._torch, "there is a GPU"
        else:
            backend, cause = self._native_if_it_can(checkpoint, self._for_native)
        backend.check(checkpoint)
        if cause:
            log.warning(
                "running on PyTorch, where drafting is exact only up to rounding and not bit for "
                "bit, because %s",
                cause,
            )
        if backend.on_cpu:
            self.device = "cpu"  # for its drafts
        _ = checkpoint.chat_template, checkpoint.eos_token_ids  # any fault shows before a download
        weights = self.weights if self.dtype == "auto" else _DTYPES[self.dtype]
        if fastest and _FOR_BATCHES in backend.weight_formats and not checkpoint.is_quantised:
            log.info("running the target in %s; --weights chooses another format", _FOR_BATCHES)
            weights = _FOR_BATCHES
        return Target(checkpoint, backend.load(checkpoint, weights), backend, self)

    def load_draft(self, checkpoint: Checkpoint, target: Target) -> Model:
        """A draft follows its target onto a GPU. On a CPU the native kernels are much quicker."""
        backend = target.backend
        if backend.on_cpu or checkpoint.is_native_only:
            backend, _ = self._native_if_it_can(checkpoint, None)
        weights = self.draft_weights
        if weights == "auto" and "int4" in backend.weight_formats:
            is_costly = checkpoint.weight_bytes() > _COSTLY_DRAFT * target.model.info.pass_bytes
            weights = "int4" if is_costly else "int8"
        model: Model = backend.load(
            checkpoint, weights if weights in backend.weight_formats else _DTYPES[self.dtype]
        )
        return model

    @property
    def head_weights(self) -> str:
        return "int8" if self.draft_weights == "auto" else self.draft_weights

    def load_int4_copy(self, target: Target) -> Model:
        if target.checkpoint.is_quantised:
            raise UsageError(
                f"{target.checkpoint.name} is quantised already, so it has no self:int4; "
                "give a smaller file of the model as the draft"
            )
        if target.backend.on_cpu and "int4" not in target.backend.weight_formats:
            with suppress(ModelError):  # another architecture, or a model with no files
                return self._native.load(target.checkpoint, "int4")
        return target.backend.load_int4_copy(target.checkpoint, target.model)

    def adopt_draft(self, module: Any) -> tuple[str, Model, Checkpoint | None]:
        """A loaded model's name, the model, and its checkpoint if it says where it came from."""
        from draftline.backends.torch.capabilities import adapt
        from draftline.checkpoint.in_memory import checkpoint_of, name_of_module

        name = name_of_module(module)
        model, has_source = adapt(module, name), getattr(module, "name_or_path", "")
        return (
            name,
            model,
            checkpoint_of(module, None, self.trust_remote_code) if has_source else None,
        )

    def _adopt(self, module: Any, tokenizer: Any) -> Target:
        from draftline.backends.torch.capabilities import adapt
        from draftline.checkpoint.in_memory import checkpoint_of

        given = self.weights, self.dtype, self.device
        if self._for_native or given != ("stored", "auto", "auto"):
            raise UsageError(
                "a model that is already loaded runs on PyTorch as it is; leave out backend, "
                "weights, dtype and device, and convert or move it with .to()"
            )
        checkpoint = checkpoint_of(module, tokenizer, self.trust_remote_code)
        model = adapt(module, checkpoint.name)
        self.device = str(model.network.device)
        return Target(checkpoint, model, self._torch, self)

    @cached_property
    def _native(self) -> NativeBackend:
        return NativeBackend(self.threads, self.max_context, self.shared)

    @cached_property
    def _torch(self) -> "TorchBackend":
        try:
            from draftline.backends.torch.backend import TorchBackend
        except (ImportError, OSError) as error:
            raise ModelError(
                f"cannot import PyTorch ({one_line(error)}); {INSTALL_TORCH}"
            ) from error
        return TorchBackend(self.device, self.threads, self.trust_remote_code)

    def _torch_for(self, cause: str) -> "TorchBackend":
        if not has_torch_extra():
            raise ModelError(f"{cause}; {INSTALL_TORCH}")
        return self._torch

    def _native_if_it_can(
        self, checkpoint: Checkpoint, asked_by: str | None
    ) -> tuple[Backend[Any], str | None]:
        """The back end, and if that is PyTorch, why."""
        name = checkpoint.name
        try:
            NativeBackend.check(checkpoint)
            if self.trust_remote_code and "auto_map" in checkpoint.config and not asked_by:
                raise UnsupportedError(f"{name} comes with code, which needs PyTorch")
            if not asked_by and has_torch_extra() and checkpoint.is_pickled:
                raise UnsupportedError(f"{name} has only pickled weights, which need PyTorch")
        except UnsupportedError as error:
            if checkpoint.is_native_only:
                remedy = "use the original safetensors checkpoint, which PyTorch may run"
                raise ModelError(f"{error.cause}; {remedy}") from error
            if asked_by:
                raise ModelError(f"{error}, by leaving out {asked_by}") from error
            return self._torch_for(error.cause), error.cause
        return self._native, None

    def _has_gpu(self) -> bool:
        if not machine.may_have_gpu():
            return False
        if not has_torch_extra():
            log.info("running on the CPU; to use the GPU, %s", INSTALL_TORCH)
            return False
        return self._torch.device.type == "cuda"
