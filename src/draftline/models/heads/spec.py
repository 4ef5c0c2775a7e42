"""A head that is a small decoder: an ordinary spec, and how it meets its target."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from draftline.checkpoint.config import Config
from draftline.checkpoint.tensors import Tensor, Tensors
from draftline.errors import ModelError, UnsupportedError
from draftline.models.registry import read_spec
from draftline.models.spec import Attention, Layer, Linear, ModelSpec, Norm, Weight, parts_of


@dataclass(frozen=True)
class FeatureFusion:
    """Makes a head's hidden state from several of the target's, joined end to end."""

    projection: Linear
    joint_norm: Norm | None = None
    layer_norms: tuple[Norm, ...] = ()  # one for each state, or none
    post_norm: Norm | None = None


@dataclass(frozen=True)
class Clusters:
    """Each centroid stands for an equal run of the output matrix's rows. Only the runs of the
    `top_k` best are scored."""

    centroids: Linear
    top_k: int


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    decoder: ModelSpec
    target_layers: tuple[int, ...]
    target_size: int
    fusion: FeatureFusion | None = None
    """Without it, the first input is the target's one state as it is."""
    normed_state: bool = False
    """Whether a step hands the next the output of its final norm, and not that norm's input."""
    state_projection: Linear | None = None
    """Of that output."""
    clusters: Clusters | None = None
    reads_target_cache: bool = False
    """Then each attention's `kv_layer` is a layer of the target, and the head has no cache."""

    @property
    def vocab_size(self) -> int:
        return self.decoder.input.embedding.shape[0]

    def own_weights(self) -> list[Weight]:
        """All but the embedding and the output matrix, which may be the target's."""
        tables = self.decoder.input.embedding, self.decoder.output
        return [weight for weight in dict.fromkeys(parts_of(self, Weight)) if weight not in tables]


@dataclass(frozen=True)
class DecoderHead:
    spec: HeadSpec
    tensors: dict[str, Tensor]
    """Where it has no embedding or output matrix, it uses the target's."""
    vocabulary: NDArray[np.int64] | None = None
    """The target's id for each row of its output matrix, if they are not the same."""

    @classmethod
    def bind(cls, spec: HeadSpec, tensors: Tensors, **more: Any) -> Self:
        """A table is its own if it is stored, and must be if the target's would not fit."""
        embedding, output = spec.decoder.input.embedding, spec.decoder.output
        shared = spec.vocab_size, spec.target_size
        weights = spec.own_weights()
        weights += [
            table for table in (embedding, output) if table.name in tensors or table.shape != shared
        ]
        bound = {weight.name: tensors.take(weight.name, *weight.shape) for weight in weights}
        vocabulary = None
        if output.shape[0] != spec.vocab_size or "d2t" in tensors:
            offsets = tensors.take_integers("d2t", output.shape[0])
            ids = np.arange(len(offsets)) + offsets
            vocabulary = tensors.checked_ids("d2t", ids, spec.vocab_size)
        tensors.check_all_taken(harmless=r"t2d$|.*rotary_emb|verifier_")
        return cls(spec, bound, vocabulary, **more)


def read_decoder(config: Config, prefix: str = "", **changes: object) -> ModelSpec:
    try:
        return read_spec(config.updated(changes), prefix)
    except UnsupportedError as error:
        raise ModelError(f"{error.cause}, or for any head; use another draft") from error


def attention_of(layer: Layer) -> Attention:
    return next(parts_of(layer.mixer, Attention))


def with_attention(layer: Layer, **changes: Any) -> Layer:
    attention = replace(attention_of(layer), **changes)
    return replace(layer, mixer=replace(layer.mixer, sublayer=attention))


def linear(name: str, outputs: int, inputs: int) -> Linear:
    return Linear((Weight(f"{name}.weight", (outputs, inputs)),))


def norm_like(norm: Norm | None, name: str, size: int) -> Norm:
    assert norm
    return replace(norm, weight=Weight(f"{name}.weight", (size,)))
