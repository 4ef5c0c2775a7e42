"""What the names of published GGUF files say: their type, their parts, and which are drafters."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

USUAL_QUANT = "Q4_K_M"

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix(\.gguf|_)|^\._", re.IGNORECASE)
_QUANT = re.compile(r"(?<![^-._/])(UD-)?([IT]?Q\d\w*|B?FP?(16|32)|(MX|NV)FP4\w*)", re.IGNORECASE)

_DRAFTERS = ("dspark", "dflash2", "dflash", "mtp", "eagle3")  # the best first
_DRAFTER = re.compile(rf"(?:^|/)({'|'.join(_DRAFTERS)})[-/]", re.IGNORECASE)
_DRAFT_QUANTS = (USUAL_QUANT, "Q4_0", "Q8_0")  # a smaller draft is quicker, and hardly worse


def parts_of(name: str) -> list[str]:
    if not (part := _PART.fullmatch(name)) or not int(part[3]):
        return [name]
    indices = range(1, int(part[3]) + 1)
    return [f"{part[1]}-{index:05}-of-{part[3]}{name[-5:]}" for index in indices]


def first_parts(names: Collection[str]) -> list[str]:
    """Of the models and the drafters."""
    return sorted(
        name
        for name in names
        if name.lower().endswith(".gguf")
        and not _NOT_A_MODEL.search(PurePosixPath(name).name)
        and parts_of(name)[0] == name
    )


def is_drafter(name: str) -> bool:
    return bool(_DRAFTER.search(name))


def quant_of(name: str) -> str:
    quants = [match[0].upper() for match in _QUANT.finditer(name)]
    return quants[-1] if quants else name


def by_file_name(names: list[str], wanted: str) -> list[str]:
    return [name for name in names if wanted == name] or [
        name for name in names if wanted == PurePosixPath(name).name
    ]


def by_quant(names: list[str], quant: str) -> list[str]:
    """`quant` may leave out the prefix UD-."""
    return [name for name in names if quant_of(name) == quant.upper()] or [
        name for name in names if quant_of(name) == f"UD-{quant.upper()}"
    ]


def drafter_for(model: str, names: Collection[str], *, is_one_repository: bool) -> str | None:
    """A drafter must be named after its model, or after none, unless one publisher's repository
    holds no other model."""
    files = first_parts(names)
    drafters = [name for name in files if is_drafter(name) and name != model]
    is_alone = {_stem(name) for name in files if not is_drafter(name)} <= {_stem(model)}
    fitting = [name for name in drafters if _stem(name) == _stem(model)]
    unnamed = [name for name in drafters if is_one_repository or _stem(name) in ("", "model")]

    def rank(name: str) -> tuple[int, int]:
        kind = _DRAFTER.findall(name)[-1].lower()
        return _DRAFTERS.index(kind), (*_DRAFT_QUANTS, quant_of(name)).index(quant_of(name))

    return min(fitting or (unnamed if is_alone else ()), key=rank, default=None)


def _stem(name: str) -> str:
    """The model's name, without a type, a part or a kind of drafter."""
    name = PurePosixPath(name).name
    name = _QUANT.sub("", part[1] if (part := _PART.fullmatch(name)) else name[:-5])
    return " ".join(word for word in re.findall("[a-z0-9]+", name.lower()) if word not in _DRAFTERS)
