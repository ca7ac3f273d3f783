"""A Hugging Face hub on loopback with one repository: a folder for each commit, and a file `main` that names one."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@contextlib.contextmanager
def serving(folder):
    """Yield the hub's URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder = folder
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        steps = urlsplit(self.path).path.strip("/").split("/")
        pinned = [step for step in steps if len(step) == 40]
        commit = pinned[0] if pinned else (self.server.folder / "main").read_text()
        body = _content(steps, self.server.folder / commit)
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(body or b"")))
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_header("ETag", _blob_name(steps[-1], body))
        self.end_headers()
        return body or b""

    def log_message(self, *_):
        pass


def _content(steps, snapshot):
    files = {path.name: path.read_bytes() for path in snapshot.iterdir()}
    if steps[0] != "api":
        return files.get(steps[-1])
    if "tree" in steps:
        answer = [
            {"type": "file", "path": name, "size": len(data), "oid": _blob_name(name, data)}
            for name, data in files.items()
        ]
    else:
        answer = {"id": "/".join(steps[2:4]), "sha": snapshot.name, "siblings": [{"rfilename": name} for name in files]}
    return json.dumps(answer).encode()


def _blob_name(name, data):
    return hashlib.new("sha256" if name.endswith(".safetensors") else "sha1", data).hexdigest()
