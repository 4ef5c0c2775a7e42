"""EAGLE and Medusa heads on the native kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from draftline.backends.model import Cache, ModelInfo, Output, SequenceInput, States
from draftline.backends.native._kernels import Projection
from draftline.backends.native.model import NativeModel
from draftline.models.heads.eagle import EagleSpec
from draftline.models.spec import Norm


@dataclass(frozen=True)
class NativeEagle:
    spec: EagleSpec
    info: ModelInfo
    decoder: NativeModel
    projection: Projection | None
    norm_weights: Mapping[str, States]

    @property
    def kv_bytes(self) -> int:
        return self.decoder.kv_bytes

    def new_cache(self) -> Cache:
        return self.decoder.new_cache()

    def fuse(self, features: States) -> States:
        if self.spec.fusion is None or self.projection is None:
            return features
        features = self._norm(features, self.spec.fusion.joint_norm)
        if norms := self.spec.fusion.layer_norms:
            parts = np.split(features, len(norms), axis=1)
            features = np.hstack(list(map(self._norm, parts, norms)))
        return self.projection(features)

    def forward(self, batch: Sequence[SequenceInput]) -> list[Output]:
        results, outputs = [], self.decoder.forward(batch, [self.info.layers + 1])
        for seq, output in zip(batch, outputs, strict=True):
            states = self._norm(output.hidden[:, seq.logits_indices], self.spec.output_norm)
            results.append(Output(output.logits, states))
        return results

    def _norm(self, states: States, norm: Norm | None) -> States:
        if norm is None:
            return states
        squares = np.mean(states * states, axis=-1, keepdims=True)
        scale = self.norm_weights[norm.weight.name] / np.sqrt(squares + norm.epsilon)
        return np.asarray(states * scale, np.float32)


@dataclass(frozen=True)
class NativeMedusa:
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
