"""Makes models with random weights count upwards, and a draft do so as often as is wanted."""

import math
import random

import numpy as np

from draftline.backends.model import BAND

CONFIDENCES = (0.35, 0.65, 0.95, 0.99, 0.99)
"""A draft's first choice is then right 79% of the time, about as SmolLM2-135M's is for the 1.7B."""


class Counting:
    """The model runs in full. Then the logits of four numbers in a row are raised far above the
    rest. The first is the best, and a draft starts one too high as often as its confidence says."""

    def __init__(self, model, *, is_draft):
        self._model, self.info, self._choices = model, model.info, []
        for token in range(model.info.vocab_size):
            draw = random.Random(token)
            confidence = draw.choice(CONFIDENCES) if is_draft else 0.999
            is_wrong = is_draft and draw.random() > confidence
            self._choices.append((1 + is_wrong, math.log((1 - confidence) / confidence / 3)))

    def __getattr__(self, name):
        return getattr(self._model, name)

    def forward(self, batch, *layers):
        outputs = self._model.forward(batch, *layers)
        for seq, output in zip(batch, outputs, strict=True):
            for row, index in enumerate(seq.logits_indices):
                last = seq.tokens[index]
                step, others = self._choices[last]
                first = (last + step) % (len(self._choices) - 8)
                values = np.float32([99, *[99 + others] * 3])
                self._write(output, row, first, values)
        return outputs

    @staticmethod
    def _write(output, row, first, values):
        logits = output.logits[row, first : first + len(values)]
        logits[:] = values if isinstance(logits, np.ndarray) else logits.new_tensor(values)
        if output.peaks is not None:
            output.peaks[row, (first + len(values) - 1) // BAND] = values[-1]
            output.peaks[row, first // BAND] = values[0]
