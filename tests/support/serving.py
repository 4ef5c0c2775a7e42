"""A real server process on loopback."""

import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": "-1", "DRAFTLINE_API_KEY": ""}
HELLO = [{"role": "user", "content": "Hello"}]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.05)
    return value


class Server:
    def __init__(self, model, *flags, key="none", prelude="pass", python=sys.executable, env=()):
        """`prelude` is Python to run in the server's process first."""
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        command = [
            python,
            "-P",
            "-c",
            f"{prelude}; import runpy; runpy.run_module('draftline', run_name='__main__')",
            "serve",
            "--port=0",
            *(["-m", model] if model else []),
            *flags,
        ]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=ENVIRONMENT | dict(env)
            )
        try:
            self.url = eventually(self._url, 180)
        except BaseException:
            self.__exit__()
            raise
        self.port = int(self.url.rpartition(":")[2])
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120
        )
        self.model = "any" if "--served-name=any" in flags else str(model)

    def _url(self):
        assert self.process.poll() is None, self.log
        found = re.search(r" at (http://\S+)\n", self.log)
        return found and found[1]

    @property
    def log(self):
        return self._log.read_text(encoding="utf-8")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model=self.model, messages=messages, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model=self.model, prompt=prompt, **options)

    def samples(self, name):
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return [
            sample
            for family in families
            for sample in family.samples
            if sample.name == f"draftline_{name}"
        ]

    def metric(self, name, **labels):
        return sum(
            sample.value for sample in self.samples(name) if labels.items() <= sample.labels.items()
        )
