"""Trains an early exit's adapter, with the target frozen (after Kangaroo, Liu et al. 2024).

It is EAGLE-3's layer with two changes. It reads one early state, that of the token itself. And it
is not unrolled, since in drafting the target's first layers give every token its true state.
"""

from typing import Any

from draftline.models.heads.eagle import usual_layers
from draftline.models.heads.exit_adapter import MODEL_TYPE
from draftline.training.eagle import EagleLearner, layer_config
from draftline.training.learner import Teacher


class ExitLearner(EagleLearner):
    steps, token_offset = 1, 0

    @staticmethod
    def layers_of(teacher: Teacher) -> tuple[int, ...]:
        return usual_layers(teacher.layers)[:1]

    def config_for(self, teacher: Teacher, width: int, draft_vocab_size: int) -> dict[str, Any]:
        (layer,) = self.layers_of(teacher)
        own = {
            "model_type": MODEL_TYPE,
            "exit_layer": layer,
            "base_model_name_or_path": teacher.name,
        }
        return own | layer_config(teacher, width, draft_vocab_size)
