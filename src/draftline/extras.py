"""What can be told about the optional PyTorch extra without importing it."""

import sys
from importlib.util import find_spec

INSTALL_TORCH = 'install the torch extra with `pip install "draftline[torch]"`'


def has_torch_extra() -> bool:
    return all(map(find_spec, ("torch", "transformers", "accelerate")))


def is_module(model: object) -> bool:
    """Whether it is a PyTorch model that is already loaded."""
    return isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ()))
