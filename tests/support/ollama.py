"""Ollama's store, as we imitate it and as its own program writes it."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

LAYER = "application/vnd.ollama.image."

# It runs in a network namespace of its own, where it first has to bring up loopback.
_CREATE = """
import fcntl, json, socket, struct, subprocess, sys, time, urllib.request
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
server = subprocess.Popen(["ollama", "serve"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
try:
    for _ in range(300):
        if socket.socket().connect_ex(("127.0.0.1", 11434)) == 0:
            break
        time.sleep(0.1)
    for folder in sys.argv[1:]:
        subprocess.run(["ollama", "create", folder.rpartition("/")[2]], cwd=folder, check=True)
    replies = []
    for path, body in json.load(sys.stdin):
        data = body and json.dumps(body).encode()
        try:
            reply = urllib.request.urlopen(f"http://127.0.0.1:11434{path}", data)
        except urllib.error.HTTPError as error:
            reply = error
        replies.append([reply.status, [*map(json.loads, reply.read().splitlines())]])
    print(json.dumps(replies))
finally:
    server.terminate()
"""


def can_run_ollama():
    has_programs = shutil.which("ollama") and shutil.which("unshare")
    return bool(has_programs) and not subprocess.run(["unshare", "-rn", "true"]).returncode


def create_with_ollama(store, folders, requests=()):
    """Each folder has a Modelfile, and its name becomes the model's. Returns the status and the
    lines of Ollama's reply to each path and body in `requests`."""
    variables = {"PATH": os.environ["PATH"], "HOME": str(store), "OLLAMA_MODELS": str(store)}
    command = ["unshare", "-rn", sys.executable, "-c", _CREATE, *map(str, folders)]
    done = subprocess.run(
        command,
        env=variables,
        input=json.dumps(requests),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert not done.returncode, done.stderr[-1000:]
    return json.loads(done.stdout.splitlines()[-1])


def add_blob(store, content):
    """Takes a path, text, or a value for JSON. Returns what a manifest says of it."""
    if isinstance(content, os.PathLike):
        data = content.read_bytes()
    else:
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256(data).hexdigest()
    (store / f"blobs/sha256-{digest}").write_bytes(data)
    return {"digest": f"sha256:{digest}", "size": len(data)}


def manifest_of(store, *parts, config=None, **layers):
    pairs = [*(("model", part) for part in parts), *layers.items()]
    layers = [{"mediaType": LAYER + kind, **add_blob(store, content)} for kind, content in pairs]
    return {"schemaVersion": 2, "config": add_blob(store, config or {}), "layers": layers}


def add_name(store, place, manifest):
    (store / place).parent.mkdir(parents=True, exist_ok=True)
    (store / place).write_text(json.dumps(manifest))
    return store / place
