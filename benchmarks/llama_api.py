"""llama.cpp's logits and tokens, through the C API of the build whose programs are on the path."""

import ctypes
import shutil
from functools import cache
from pathlib import Path

import numpy as np


class Pointer(ctypes.c_void_p):
    """ctypes would turn a plain one into a number, and pass that back in 32 bits."""


class Options(ctypes.Structure):
    """Room for llama.cpp's default options, which are handed back to it unread."""

    _fields_ = (("words", ctypes.c_uint64 * 128),)


class Batch(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int32), ("arrays", ctypes.c_void_p * 6))


@cache
def library():
    """Returns None if llama.cpp is not installed."""
    if not (program := shutil.which("llama-quantize")):
        return None
    found = ctypes.CDLL(str(Path(program).resolve().parents[1] / "lib/libllama.so"))
    found.llama_backend_init()
    return found


def call(name, *arguments, returns=Pointer):
    function = library()[f"llama_{name}"]
    function.restype = returns
    return function(*arguments)


class Llama:
    def __init__(self, path, threads=1, *, vocabulary_only=False):
        options = call("model_default_params", returns=Options)
        options.words[8] |= vocabulary_only  # where build 9222 has `vocab_only`
        self._model = call("model_load_from_file", bytes(Path(path)), options)
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self._vocabulary = call("model_get_vocab", self._model)
        self._context = None
        if not vocabulary_only:
            options = call("context_default_params", returns=Options)
            self._context = call("init_from_model", self._model, options)
            call("set_n_threads", self._context, threads, threads)

    def logits(self, tokens):
        """Its default context holds 512 tokens."""
        ids, wanted = np.array(tokens, np.int32), np.ones(len(tokens), np.int8)
        batch = Batch(len(tokens), (ids.ctypes.data, None, None, None, None, wanted.ctypes.data))
        call("memory_clear", call("get_memory", self._context), True)
        if call("decode", self._context, batch, returns=ctypes.c_int32):
            raise RuntimeError("llama.cpp cannot run these tokens")
        rows = call("get_logits", self._context, returns=ctypes.POINTER(ctypes.c_float))
        size = call("vocab_n_tokens", self._vocabulary, returns=ctypes.c_int32)
        return np.ctypeslib.as_array(rows, (len(tokens), size)).copy()

    def encode(self, text):
        data = text.encode()
        tokens = (ctypes.c_int32 * (len(data) + 8))()
        arguments = self._vocabulary, data, len(data), tokens, len(tokens), True, True
        return tokens[: call("tokenize", *arguments, returns=ctypes.c_int32)]

    def close(self):
        call("free", self._context)
        call("model_free", self._model)
