"""EAGLE and Medusa heads on the native kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from draftline.backends.heads.eagle import Eagle, EagleDesign
from draftline.backends.heads.medusa import Medusa
from draftline.backends.model import (
    Cache,
    EagleModel,
    MedusaModel,
    ModelInfo,
    Output,
    SequenceInput,
    States,
)
from draftline.backends.native._kernels import Format, Projection
from draftline.backends.native.layout import LayerLayout, Layout, Stack, at_least_8_bits
from draftline.backends.native.loader import NativeBackend
from draftline.backends.native.model import NativeModel
from draftline.backends.native.tensors import Tensor


@dataclass(frozen=True)
class _Eagle:
    design: EagleDesign
    info: ModelInfo
    decoder: NativeModel
    fc: Projection | None
    norms: dict[str, States]

    @property
    def kv_bytes(self) -> int:
        return self.decoder.kv_bytes

    def new_cache(self) -> Cache:
        return self.decoder.new_cache()

    def merge(self, features: States) -> States:
        if self.fc is None:
            return features
        if self.design.norm_before_fc:
            features = self._norm(features, "input_norm")
        if self.design.fc_norm:
            parts = enumerate(np.split(features, len(self.design.target_layers), axis=1))
            features = np.hstack([self._norm(it, f"fc_norm.{index}") for index, it in parts])
        return self.fc(features)

    def step(self, batch: Sequence[SequenceInput]) -> list[Output]:
        results, outputs = [], self.decoder.forward(batch, [self.info.layers + 1])
        for rows, output in zip(batch, outputs, strict=True):
            states = output.hidden[:, rows.logits_indices]
            states = self._norm(states, "norm") if self.design.norm_output else states
            results.append(Output(output.logits, states))
        return results

    def _norm(self, states: States, name: str) -> States:
        squares = np.mean(states * states, axis=-1, keepdims=True)
        scale = self.norms[f"{name}.weight"] / np.sqrt(squares + self.design.decoder.norm_epsilon)
        return np.asarray(states * scale, np.float32)


def load_eagle(
    backend: NativeBackend, name: str, head: Eagle, target: NativeModel, format: Format | None
) -> EagleModel:
    design, tensors = head.design, head.tensors
    finer = at_least_8_bits(format)

    def stack(format: Format | None, *names: str) -> Stack:
        parts = [tensors[f"{it}.weight"] for it in names]
        return Stack.of(parts, format, [tensors.get(f"{it}.bias") for it in names])

    def layer(prefix: str) -> LayerLayout:
        def norm(name: str) -> Tensor | None:
            return tensors.get(f"{prefix}.{name}.weight")

        def linear(block: str, *names: str) -> Stack:
            return stack(format, *(f"{prefix}.{block}.{it}_proj" for it in names))

        joins = norm("hidden_norm")
        return LayerLayout(
            attention_norm=joins or norm("input_layernorm"),
            qkv=linear("self_attn", "q", "k", "v"),
            query_norm=norm("self_attn.q_norm"),
            key_norm=norm("self_attn.k_norm"),
            attention_out=linear("self_attn", "o"),
            attention_out_norm=None,
            mlp_norm=norm("post_attention_layernorm"),
            gate_up=linear("mlp", "gate", "up"),
            down=linear("mlp", "down"),
            down_norm=None,
            token_norm=joins and norm("input_layernorm"),
            normed_residual=bool(joins) and design.norm_before_residual,
        )

    def table(name: str, otherwise: Stack) -> Stack:
        return stack(finer, name) if f"{name}.weight" in tensors else otherwise

    fc = stack(finer, "fc")
    layout = Layout(
        table("embed_tokens", target.layout.embedding),
        tuple(layer(f"layers.{index}") for index in range(len(design.decoder.layers))),
        tensors.get("norm.weight"),
        table("lm_head", target.layout.output),
        entry=None if design.third else fc,
    )
    norms = ("input_norm.", "fc_norm.", "norm.")
    decoder = backend.assemble(name, design.decoder, layout, target.matrices)
    return _Eagle(
        design=design,
        info=replace(decoder.info, own_bytes=decoder.info.own_bytes + design.third * fc.nbytes),
        decoder=decoder,
        fc=backend.projections(name, [fc], {})[fc] if design.third else None,
        norms={key: it.read_f32() for key, it in tensors.items() if key.startswith(norms)},
    )


@dataclass(frozen=True)
class _Medusa:
    chains: list[list[Projection]]  # for each head its blocks, then its output
    info: ModelInfo

    @property
    def heads(self) -> int:
        return len(self.chains)

    def logits(self, state: States, head: int) -> States:
        *blocks, output = self.chains[head]
        state = state[None]
        for block in blocks:
            half = block(state) / 2
            state = state + half * (1 + np.tanh(half))  # SiLU, in a form that cannot overflow
        logits: States = output(state)[0]
        return logits


def load_medusa(
    backend: NativeBackend, name: str, head: Medusa, target: NativeModel, format: Format | None
) -> MedusaModel:
    finer = at_least_8_bits(format)
    chains = [
        [
            *(Stack.of([weight], format, [bias]) for weight, bias in it.blocks),
            Stack.of([it.output], finer) if it.output else target.layout.output,
        ]
        for it in head.heads
    ]
    stacks = [it for chain in chains for it in chain]
    packed = backend.projections(name, stacks, target.matrices)
    own = sum(it.nbytes for it in packed if it not in target.matrices)
    info = replace(target.info, pass_bytes=sum(it.nbytes for it in stacks), own_bytes=own)
    return _Medusa([[packed[it] for it in chain] for chain in chains], info)
