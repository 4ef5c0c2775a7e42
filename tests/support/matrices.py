"""Reads a packed matrix back, as a model reads its embedding."""

from draftline.backends.model import SequenceInput
from draftline.backends.native import _kernels as native


def read_back(matrix, outputs, inputs, instruction_set):
    def linear(*shape):
        return native.Linear([native.Matrix(native.Arena(), instruction_set, "f32", *shape)], [])

    no_norm = native.Norm([], 0)
    mlp = native.Mlp(linear(2, inputs), linear(inputs, 1), native.Activation.silu)
    layer = native.Layer(native.Block(no_norm, mlp, no_norm), [])
    spec = native.ModelSpec(
        native.TokenInput(matrix, 1), [layer], no_norm, native.OutputStage(matrix)
    )
    model = native.Model(spec, instruction_set, native.Pool(1))
    _, hidden, _ = model.forward([SequenceInput.chain(model.new_cache(), range(outputs))], [0])
    return hidden[0]
