"""An early exit's adapter, as `draftline train exit` saves it (after Kangaroo, Liu et al. 2024).

It has EAGLE-3's layer and tensors, and reads one early layer of the target.
"""

from draftline.checkpoint.protocol import Checkpoint
from draftline.models.heads.eagle import eagle3_spec
from draftline.models.heads.spec import DecoderHead
from draftline.models.heads.target import TargetShape, check_fit, misfit

MODEL_TYPE = "draftline_exit"


class ExitAdapter(DecoderHead):
    pass


def read_exit_adapter(checkpoint: Checkpoint, target: TargetShape) -> ExitAdapter | None:
    config = checkpoint.config
    if config.get("model_type") != MODEL_TYPE:
        return None
    layer = config.count("exit_layer")
    spec = eagle3_spec(config, (layer,))
    check_fit(checkpoint.name, target, spec.target_size, spec.vocab_size)
    if layer >= target.layers:
        raise misfit(
            checkpoint.name, f"it exits after {layer} layers and the target has {target.layers}"
        )
    return ExitAdapter.bind(spec, checkpoint.head_tensors())
