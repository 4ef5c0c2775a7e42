"""A Hugging Face Hub on loopback, with one repository. Each commit is a folder under `root`."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api


class Repository(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path
        server.requests += 1
        if path.startswith(f"/api/models/{server.repository}/tree/"):
            revision, *inside = map(unquote, path.partition("/tree/")[2].split("/"))
            commit = server.root / server.refs.get(revision, revision)
            files = (file for file in commit.joinpath(*inside).rglob("*") if file.is_file())
            names = (file.relative_to(commit).as_posix() for file in files)
            listing = [{"type": "file", "path": name, "size": 0, "oid": ""} for name in names]
            return self.reply(200, {}, json.dumps(listing).encode())
        if not path.startswith(prefix := f"/{server.repository}/resolve/"):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        revision, name = map(unquote, path.removeprefix(prefix).split("/", 1))
        folder = server.root / server.refs.get(revision, revision)
        if not folder.is_dir():
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if not (folder / name).is_file():
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": folder.name})
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if asked and server.has_ranges:
            return self.reply_in_part(folder / name, *map(int, asked.groups()))
        body = (folder / name).read_bytes()
        if self.command == "GET" and not asked:
            server.downloads.append(name)
        etag = hashlib.sha256(body).hexdigest()
        return self.reply(200, {"X-Repo-Commit": folder.name, "ETag": etag}, body)

    def do_HEAD(self):
        self.do_GET()

    def reply_in_part(self, path, first, last):
        with path.open("rb") as file:
            file.seek(first)
            body = file.read(last + 1 - first)
        self.server.bytes_in_ranges += len(body)
        extent = f"bytes {first}-{first + len(body) - 1}/{path.stat().st_size}"
        self.reply(206, {"Content-Range": extent}, body)

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_hub(repository, root, refs, cache, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Repository)
    server.repository, server.root, server.refs, server.has_ranges = repository, root, refs, True
    server.requests, server.downloads, server.bytes_in_ranges = 0, [], 0
    server.handle_error = lambda *arguments: None  # a client that wanted a range hangs up
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("XDG_CACHE_HOME", f"{cache}-ours")  # tests use one commit for many listings
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
