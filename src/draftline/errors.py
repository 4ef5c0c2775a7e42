"""Every error that draftline raises on purpose. A message is one line: cause, then remedy."""

USE_ORIGINAL = "use the original safetensors checkpoint (--weights int8 or int4 quantises it)"


class DraftlineError(Exception):
    """The base of all draftline's errors."""


class ModelError(DraftlineError):
    """A model cannot be found, read or run."""


class UnsupportedError(ModelError):
    """The native back end cannot run a model that PyTorch may."""

    def __init__(self, cause: str, remedy: str = "use the PyTorch back end") -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


class UsageError(DraftlineError, ValueError):
    """An option, prompt or prompt file is not valid."""


class ContextError(UsageError):
    """A prompt leaves no room for an answer."""


def one_line(error: BaseException) -> str:
    """Another library's error, short enough to quote as a cause."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__
