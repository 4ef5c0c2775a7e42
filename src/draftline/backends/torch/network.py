"""One way to call any transformers causal model, and what its config says about it."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from draftline.backends import machine
from draftline.backends.model import ModelInfo, Output, States
from draftline.backends.torch.transfer import to_device
from draftline.checkpoint.in_memory import unwrap
from draftline.checkpoint.tensors import Tensor
from draftline.errors import DraftlineError, ModelError, one_line
from draftline.sampling.logits import Array

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_UNBOUNDED = 1 << 20  # the context of a model that states none


@dataclass(frozen=True)
class AttentionSpan:
    """How far back one type of layer sees."""

    layer_type: str
    window: int  # 0 for all the way


@dataclass(frozen=True)
class Computed:
    logits: torch.Tensor  # [batch, columns asked for, vocabulary]
    hidden: torch.Tensor | None  # [layers asked for, batch, tokens, hidden size]
    past: Any


class Network:
    def __init__(self, module: Any, name: str) -> None:
        self.module, self.name, self.base = module.eval(), name, unwrap(module)
        self.config = self.base.config.get_text_config(decoder=True)
        self.takes = inspect.signature(self.base.forward).parameters.keys()
        self.cache_name = next((name for name in _CACHE_NAMES if name in self.takes), None)
        self._embedding = self.base.get_input_embeddings().weight
        self.dtype: torch.dtype = self.base.dtype
        offloaded = self._embedding.is_meta
        self.device: torch.device = torch.device("cpu") if offloaded else self._embedding.device
        self.keeps_tensors = self.device.type == "cuda"
        """Whether logits stay where they are. NumPy is quicker with those of a CPU."""
        self.pads_to_buckets = self.device.type == "cuda"
        """Whether passes with no graph are padded too. On a CPU, a new shape costs nothing."""
        self._experts = [part for part in self.base.modules() if hasattr(part, "is_concatenated")]

    @property
    def on_one_gpu(self) -> bool:
        devices = {parameter.device for parameter in self.base.parameters()}
        return self.device.type == "cuda" and devices == {self.device}

    @cached_property
    def _experts_wait(self) -> bool:
        """transformers multiplies by experts with `_grouped_mm`, which reads the sizes of the
        groups on the host, except in bfloat16 from Hopper on."""
        is_recent = self.device.type == "cuda" and torch.cuda.get_device_capability(
            self.device
        ) >= (9, 0)
        return bool(self._experts) and not (is_recent and self.dtype == torch.bfloat16)

    def can_run_without_waits(self, tokens: int) -> bool:
        """`batched_mm` copies an expert for each token that chose it, so it is for few tokens."""
        chosen = tokens * getattr(self.config, "num_experts_per_tok", 8)
        return not self._experts_wait or chosen <= self._experts[0].num_experts

    @contextmanager
    def without_waits(self) -> Iterator[None]:
        if not self._experts_wait:
            yield
            return
        usual = self.base.config._experts_implementation  # noqa: SLF001
        self.base.config._experts_implementation = "batched_mm"  # noqa: SLF001
        try:
            yield
        finally:
            self.base.config._experts_implementation = usual  # noqa: SLF001

    def tables(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The embedding and the output matrix."""
        output = getattr(self.base.get_output_embeddings(), "weight", self._embedding)
        if output.is_meta or self._embedding.is_meta:
            raise ModelError(
                f"part of {self.name} is offloaded, so a head cannot share its embedding; "
                "use more GPU memory, or a narrower dtype"
            )
        return self._embedding.detach(), output.detach()

    def load(self, tensor: Tensor) -> torch.Tensor:
        """A head's, on the model's device and in its dtype."""
        return torch.from_numpy(tensor.read_f32()).to(self.device, self.dtype)

    def tensor_of(self, states: Array) -> torch.Tensor:
        tensor: torch.Tensor = to_device(states, self.device).to(self.dtype)
        return tensor

    def logits_of(self, final_states: States) -> Array:
        """With the scales and the cap that transformers' configs have keys for."""
        with self.running():
            output = self.tables()[1]
            logits = (self.tensor_of(final_states).to(output.device) @ output.T).float()
            logits *= getattr(self.config, "logit_scale", None) or 1
            logits /= getattr(self.config, "logits_scaling", None) or 1
            if cap := getattr(self.config, "final_logit_softcapping", None):
                logits = cap * (logits / cap).tanh()
            return logits[:, : len(self._embedding)]

    def spans(self) -> list[AttentionSpan] | None:
        """One for each type of layer, or None if some layer keeps more than keys and values."""
        if getattr(self.base, "_is_stateful", False) or not self.cache_name:
            return None
        try:
            layers = DynamicCache(config=self.base.config).layers
        except Exception:  # the model has a kind of cache of its own
            return None
        while layers and type(layers[-1]).__name__ == "DummyLayer":  # it reads an earlier layer's
            layers.pop()
        if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
            return None
        types = getattr(self.config, "layer_types", None)
        chunked = getattr(self.config, "attention_chunk_size", None)
        types = types or ["chunked_attention" if chunked else "attention"] * len(layers)
        windows = [getattr(layer, "sliding_window", 0) for layer in layers]
        return list(dict.fromkeys(map(AttentionSpan, types, windows)))

    def call(
        self,
        tokens: torch.Tensor,
        past: Any,
        first_column: int,
        hidden_layers: Sequence[int] = (),
        **inputs: Any,
    ) -> Computed:
        """Logits are computed from `first_column` on."""
        columns = tokens.shape[1] - first_column
        if "logits_to_keep" in self.takes:
            inputs["logits_to_keep"] = columns
        if past is not None and self.cache_name:
            inputs[self.cache_name] = past
        if hidden_layers:
            inputs["output_hidden_states"] = True
        result = self.module(input_ids=tokens, use_cache=True, return_dict=True, **inputs)
        hidden = [result.hidden_states[layer].to(self.device) for layer in hidden_layers]
        return Computed(
            result.logits[:, -columns:, : len(self._embedding)],
            torch.stack(hidden) if hidden else None,
            _past_in(result),
        )

    def output(self, logits: torch.Tensor, hidden: torch.Tensor | None) -> Output:
        """Copies one sequence's results out of buffers that the next pass may write to."""
        logits = logits.to(torch.float32, copy=True)
        if logits.is_cuda:  # so that the pass is timed, and not only its launch
            torch.cuda.synchronize(logits.device)
        states = np.empty((0, 0, 0), np.float32)
        if hidden is not None:
            states = hidden.to("cpu", torch.float32, copy=True).numpy()
        return Output(logits if self.keeps_tensors else logits.cpu().numpy(), states)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with torch.inference_mode():
                yield
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise ModelError(
                f"{self.name} ran out of memory on {self.device}; use a shorter text, a narrower "
                "dtype or a smaller model"
            ) from error
        except DraftlineError:
            raise
        except Exception as error:  # a model's code can fail in any way
            raise ModelError(
                f"{self.name} failed in transformers ({type(error).__name__}: {one_line(error)}); "
                "check that its own generate() works"
            ) from error

    def free_memory(self) -> int:
        if self.device.type != "cuda":
            return machine.free_memory()
        return torch.cuda.mem_get_info(self.device)[0]

    def measure(self) -> ModelInfo:
        with self.running():
            token = torch.zeros((1, 1), dtype=torch.long, device=self.device)
            flags = {"use_cache": True, "output_hidden_states": True, "return_dict": True}
            trial = self.module(input_ids=token + 1, **flags)
        layers = getattr(_past_in(trial), "layers", ())
        cached = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        head = getattr(self.base.get_output_embeddings(), "weight", self._embedding)
        body = [
            weight
            for weight in self.base.parameters()
            if weight is not head and weight is not self._embedding
        ]
        on_cpu = self.device.type == "cpu"
        return ModelInfo(
            vocab_size=min(trial.logits.shape[-1], len(self._embedding)),
            context_length=_context_length(self.config),
            layers=len(trial.hidden_states) - 1,
            hidden_size=trial.hidden_states[0].shape[-1],
            pass_bytes=sum(weight.numel() * weight.element_size() for weight in (*body, head)),
            parameters=sum(weight.numel() for weight in body),
            own_bytes=sum(weight.nbytes for weight in self.base.parameters()),
            kv_bytes_per_token=sum(
                tensor.nbytes for tensor in cached if isinstance(tensor, torch.Tensor)
            ),
            free_tokens=2 if on_cpu else 100,
            prefill_chunk=256 if on_cpu else 2048,
        )


def _past_in(result: Any) -> Any:
    return next((result[name] for name in _CACHE_NAMES if name in result), None)


def _context_length(config: Any) -> int:
    """It ends where the frequencies of RoPE would start to depend on the length of the text."""
    stated = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len"))
    length = next((value for value in stated if isinstance(value, int) and value > 0), _UNBOUNDED)
    rope = getattr(config, "rope_parameters", None) or {}
    trained = rope.get("original_max_position_embeddings", length)
    if rope.get("rope_type") == "longrope":
        return min(length, int(trained))
    if rope.get("rope_type") == "yarn":
        return max(length, int(trained * (rope.get("factor") or 1)))
    return length
