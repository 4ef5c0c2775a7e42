"""Starts llama.cpp's server and Ollama on loopback, and reads what they stream.

The `xllamacpp` package holds llama.cpp's own server. Its x86-64 build has AVX2 and no AVX-512.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

LLAMA_SERVER = """
import json, signal, sys, xllamacpp
path, port, threads, context, method, draft, length = json.loads(sys.argv[1])
params = xllamacpp.CommonParams()
params.model.path, params.port, params.n_ctx, params.n_parallel = path, port, context, 1
params.cache_ram_mib = 0
for owner in (params, params.speculative.draft):
    owner.cpuparams.n_threads = owner.cpuparams_batch.n_threads = threads
if method:
    kinds = xllamacpp.common_speculative_type
    params.speculative.types = [kinds[f"COMMON_SPECULATIVE_TYPE_{method}"]]
    params.speculative.draft.mparams.path, params.speculative.draft.n_max = draft, length
server = xllamacpp.Server(params)
signal.pause()
"""
START_SECONDS = 120


def events(url, body, headers=()):
    """Yields the JSON objects of a streamed answer, with or without SSE's prefix."""
    headers = {"Content-Type": "application/json", **dict(headers)}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=600) as response:
        for line in response:
            if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                yield json.loads(data)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(name, command, probe, environment=None):
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not answers(probe):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"error: {name} did not start. It said:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield
        finally:
            process.terminate()


def answers(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


@contextmanager
def llama_server(path, threads, context, method="", draft="", length=0):
    """Yields its URL. `method` is one of llama.cpp's, such as DRAFT_SIMPLE."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    settings = json.dumps([path, port, threads, context, method, draft, length])
    with serving("llama.cpp", [sys.executable, "-c", LLAMA_SERVER, settings], f"{url}/health"):
        yield url


@contextmanager
def ollama_server(path):
    """Yields its URL. It has a store of its own, in which the file is the model `peer`."""
    with tempfile.TemporaryDirectory() as home:
        url = f"http://127.0.0.1:{free_port()}"
        environment = os.environ | {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": url}
        environment |= {"OLLAMA_KEEP_ALIVE": "-1", "OLLAMA_NO_CLOUD": "1"}
        with serving("Ollama", ["ollama", "serve"], url, environment):
            (recipe := Path(home, "Modelfile")).write_text(f"FROM {Path(path).resolve()}\n")
            create = ["ollama", "create", "peer", "-f", recipe]
            if (made := subprocess.run(create, env=environment, capture_output=True)).returncode:
                sys.exit(f"error: Ollama cannot import {path}: {made.stderr.decode()[-500:]}")
            yield url
