"""Embeds texts with sentence-transformers, on one thread of its own."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.backends import machine
from draftline.errors import ModelError, one_line
from draftline.logger import log

_BATCH = 32  # texts; other requests' batches take turns with these


class Embeddings(NamedTuple):
    vectors: NDArray[np.float32]
    tokens: int
    truncated: list[int]
    """The places of texts that are longer than the model reads."""


class Embedder:
    def __init__(self, source: str, threads: int | None, trust_remote_code: bool) -> None:
        log.info("loading %s", source)
        try:
            import_module("torch").set_num_threads(threads or machine.default_threads())
            import_module("transformers").logging.disable_progress_bar()
            library: Any = import_module("sentence_transformers")
            self._model = library.SentenceTransformer(source, trust_remote_code=trust_remote_code)
        except Exception as error:  # the library passes on those of the Hub and of transformers
            raise ModelError(
                f"cannot load the embedding model {source} ({one_line(error)}); name one that "
                "sentence-transformers reads"
            ) from error
        self._thread = ThreadPoolExecutor(1, "draftline-embeddings")

    async def embed(self, texts: Sequence[str]) -> Embeddings:
        vectors, lengths, loop = [], list[int](), asyncio.get_running_loop()
        for start in range(0, len(texts), _BATCH):
            batch = [*texts[start : start + _BATCH]]
            found, counts = await loop.run_in_executor(self._thread, self._embed, batch)
            vectors.append(found)
            lengths += counts
        limit = self._model.max_seq_length
        truncated = [place for place, length in enumerate(lengths) if length > limit]
        tokens = sum(min(length, limit) for length in lengths)
        return Embeddings(np.concatenate(vectors), tokens, truncated)

    def _embed(self, texts: list[str]) -> tuple[NDArray[np.float32], list[int]]:
        if callable(tokenizer := self._model.tokenizer):
            tokens = tokenizer(texts, verbose=False)["input_ids"]
        else:  # a static model has that of the tokenizers package
            tokens = tokenizer.encode_batch(texts, add_special_tokens=False)
        vectors = self._model.encode(texts, batch_size=_BATCH, show_progress_bar=False)
        return vectors.astype(np.float32), [*map(len, tokens)]
