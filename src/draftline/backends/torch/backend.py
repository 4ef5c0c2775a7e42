"""The PyTorch back end. It loads through transformers, onto one device or spread over several."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NoReturn

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging as transformers_logging

from draftline.backends import machine
from draftline.backends.model import HeadModel, States
from draftline.backends.torch.capabilities import adapt
from draftline.backends.torch.chains import ChainModel
from draftline.backends.torch.heads import TorchAssistant, TorchBlockHead, TorchHead
from draftline.backends.torch.int4 import int4_copy
from draftline.backends.torch.medusa import TorchMedusa
from draftline.backends.torch.network import Network
from draftline.backends.torch.transformers_mtp import TransformersMtpHead
from draftline.backends.torch.trees import TreeModel
from draftline.checkpoint.adapter import Adapter
from draftline.checkpoint.protocol import Checkpoint
from draftline.errors import ModelError, UsageError, one_line
from draftline.extras import INSTALL_TORCH
from draftline.logger import log, report_loading
from draftline.models.heads.medusa import Medusa
from draftline.models.heads.mtp import TransformersMtp
from draftline.models.heads.spec import DecoderHead
from draftline.models.spec import ContextInput
from draftline.sampling.logits import Array

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

TorchModel = TreeModel | ChainModel

# These take images too, and have no class for text alone. Without images they are causal models.
_WITH_IMAGES = ("llava", "mistral3")
_GPU_SHARE = 0.8  # of free memory; the rest is for the KV cache and a draft


class TorchBackend:
    weight_formats = ("stored", *DTYPES)

    def __init__(self, device: str, threads: int | None, trust_remote_code: bool) -> None:
        self.device, self._trust = usable_device(device), trust_remote_code
        torch.set_num_threads(threads or min(torch.get_num_threads(), machine.default_threads()))

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def check(self, checkpoint: Checkpoint) -> None:
        if checkpoint.is_native_only:
            raise ModelError(
                f"{checkpoint.name} is GGUF, which PyTorch does not read; "
                "use the original safetensors checkpoint"
            )
        model_type = checkpoint.config.get("model_type")
        classes = checkpoint.config.get("architectures") or []
        if self._trust and "auto_map" in checkpoint.config:
            return
        if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
            remedy = "upgrade transformers"
            if "auto_map" in checkpoint.config:
                remedy = "if you trust the code that it comes with, pass --trust-remote-code"
            raise ModelError(
                f"transformers has no model type {model_type}, as {checkpoint.name} is; {remedy}"
            )
        generative = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
        own = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
        others = [name for name in classes if name != own and not str(name).endswith(generative)]
        is_causal = own or model_type in _WITH_IMAGES
        if not is_causal or others or checkpoint.config.get("is_encoder_decoder"):
            raise ModelError(
                f"{checkpoint.name} is a {(others or classes or [model_type])[0]}, not a "
                "causal language model; use a model that continues text"
            )

    def load(self, checkpoint: Checkpoint, weights: str = "stored") -> TorchModel:
        self.check(checkpoint)
        checkpoint.weight_bytes()  # any download comes before the progress bar
        report_loading(checkpoint.name, 0)
        model = adapt(self.load_module(checkpoint, weights), checkpoint.name)
        report_loading(checkpoint.name, 1)
        return model

    def load_module(self, checkpoint: Checkpoint, weights: str) -> Any:
        dtype = DTYPES.get(weights)
        place = self._place(checkpoint, dtype)
        models: Any = transformers.AutoModelForCausalLM
        if checkpoint.config.get("model_type") in _WITH_IMAGES:
            models = transformers.AutoModelForImageTextToText
        try:
            with quietly():
                module, report = models.from_pretrained(
                    # Code that a model comes with is fetched by transformers.
                    checkpoint.source if self._trust else checkpoint.location,
                    revision=checkpoint.revision,
                    dtype=dtype or "auto",
                    device_map=place,
                    trust_remote_code=self._trust,
                    ignore_mismatched_sizes=True,  # so that the report names them
                    output_loading_info=True,
                )
        except UnpicklingError as error:
            raise checkpoint.damaged(
                "the pickled weights", "they hold more than tensors"
            ) from error
        except Exception as error:  # from transformers, a quantiser, or the model's own code
            raise ModelError(f"cannot load {checkpoint.name} ({_explain(error)}") from error
        if wrong := sorted(
            [*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])]
        ):
            raise ModelError(
                f"the weights of {checkpoint.name} do not fit its config.json ({wrong[0]} is "
                "missing or has another shape); take both from the same checkpoint"
            )
        if unused := sorted(report["unexpected_keys"]):
            log.warning(
                "%s holds tensors that are not used, such as %s", checkpoint.name, unused[0]
            )
        return _merged(module, checkpoint.adapter) if checkpoint.adapter else module

    def load_int4_copy(self, checkpoint: Checkpoint, target: TorchModel) -> TorchModel:
        return adapt(int4_copy(target.network), checkpoint.name)

    def load_head(
        self, name: str, head: DecoderHead | TransformersMtp, target: TorchModel, weights: str
    ) -> HeadModel:
        """A head takes its target's dtype."""
        try:
            return self._head(name, head, target)
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise ModelError(
                f"the head {name} does not fit in memory beside its target; use another draft"
            ) from error

    def _head(
        self, name: str, head: DecoderHead | TransformersMtp, target: TorchModel
    ) -> HeadModel:
        if isinstance(head, TransformersMtp):
            return TransformersMtpHead(_load_mtp(target.network), target.network, target.info)
        if isinstance(head.spec.decoder.input, ContextInput):
            return TorchBlockHead(head, target.network)
        if not head.spec.reads_target_cache:
            return TorchHead(head, target.network)
        if not isinstance(target, TreeModel):
            raise ModelError(
                f"{target.network.name} keeps its cache in its own way, so {name} cannot read it; "
                "load the model with sdpa or eager attention, or use another draft"
            )
        return TorchAssistant(head, target.network, target.pool)

    def load_medusa(self, name: str, head: Medusa, target: TorchModel, weights: str) -> TorchMedusa:
        return TorchMedusa(head, target.network, target.info)

    def tables(self, model: TorchModel) -> tuple[torch.Tensor, torch.Tensor]:
        return model.network.tables()

    def logits_of(self, model: TorchModel, final_states: States) -> Array:
        return model.network.logits_of(final_states)

    def prefix_store(self, folder: Path, limit: int) -> NoReturn:
        raise UsageError(
            "prefix_cache needs the native back end, and this is PyTorch; leave it out"
        )

    def describe(self, model: TorchModel) -> dict[str, Any]:
        network, graphs = model.network, getattr(model, "graphs", None)
        return {
            "backend": "torch",
            "device": str(network.device),
            "dtype": str(network.dtype).removeprefix("torch."),
            "cuda_graphs": bool(graphs and graphs.working),
            "threads": torch.get_num_threads(),
        }

    def _place(
        self, checkpoint: Checkpoint, dtype: torch.dtype | None
    ) -> str | dict[str, Any] | None:
        """A `device_map`. A model stays on one GPU if it fits, since only then has it graphs."""
        needed = checkpoint.weight_bytes()
        stored = getattr(
            torch, str(checkpoint.config.get("dtype", checkpoint.config.get("torch_dtype"))), 0
        )
        if (
            dtype
            and isinstance(stored, torch.dtype)
            and "quantization_config" not in checkpoint.config
        ):
            needed = needed * dtype.itemsize // stored.itemsize
        if self.on_cpu:
            if needed > (free := machine.free_memory()):
                raise ModelError(
                    f"{checkpoint.name} needs {needed / 1e9:.1f} GB for its weights and "
                    f"{free / 1e9:.1f} GB of memory is free; use a smaller model or dtype"
                )
            return None
        if self.device == torch.device("cuda") and needed > _GPU_SHARE * _free_gpu_memory():
            log.info("%s is too large for one GPU, so accelerate is placing it", checkpoint.name)
            return "auto"
        return {"": self.device}


def _merged(module: Any, adapter: Adapter) -> Any:
    try:
        from peft import PeftModel

        _ = adapter.weights  # it is fetched
        with quietly(), warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            if adapter.vocab_size:
                module.resize_token_embeddings(adapter.vocab_size, mean_resizing=False)
            if adapter.changes_a_table:  # tied tables part, as they were in training
                output = module.get_output_embeddings()
                output.weight = torch.nn.Parameter(output.weight.detach().clone())
                module.config.tie_word_embeddings = False
            return PeftModel.from_pretrained(module, adapter.files.folder).merge_and_unload()
    except ModelError:
        raise
    except Exception as error:  # from PEFT or PyTorch
        remedy = "use the model that it was trained on"
        raise ModelError(
            f"cannot merge the adapter {adapter.name} ({one_line(error)}); "
            + (INSTALL_TORCH if isinstance(error, ImportError) else remedy)
        ) from error


def _load_mtp(target: Network) -> Any:
    try:
        from transformers.modeling_layers import MtpModel

        with quietly():
            return MtpModel.from_pretrained(target.base, device_map={"": target.device})
    except Exception as error:  # from transformers, or the model's own code
        raise ModelError(
            f"transformers cannot load the MTP head of {target.name} ({one_line(error)}); "
            "use another draft"
        ) from error


def _free_gpu_memory() -> int:
    return torch.cuda.mem_get_info()[0]


def usable_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # each kind of device has its own way of being absent
        raise UsageError(
            f"PyTorch cannot use the device {name} ({one_line(error)}); "
            "give auto, cpu, cuda, cuda:N or mps, with a build of PyTorch that has it"
        ) from error
    return device


def _explain(error: Exception) -> str:
    remedy = "check that its files are whole and that transformers can load it"
    if isinstance(error, ImportError):
        remedy = "install the package that it needs"
    elif isinstance(error, torch.OutOfMemoryError | MemoryError):
        remedy = "use a smaller model or dtype"
    return f"{type(error).__name__}: {one_line(error)}); {remedy}"


@contextmanager
def quietly() -> Iterator[None]:
    """Its report on the weights is replaced by one line, and its progress bar by our own."""
    logging: Any = transformers_logging
    verbosity, bars = logging.get_verbosity(), logging.set_tqdm_hook(_no_bar)
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(bars)


def _no_bar(factory: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return factory(*arguments, **named | {"disable": True})
