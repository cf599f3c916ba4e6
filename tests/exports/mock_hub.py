"""A model hub on 127.0.0.1 that serves folders, and answers as huggingface_hub's source says that the real one does."""

import hashlib
import importlib
import json
import os
import re
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT, TOKEN = "a" * 40, "the-right-token"
ROUTE = re.compile(
    r"/(?P<api>api/models/)?(?P<name>[^/]+/[^/]+)(/(?P<kind>revision|tree|resolve)/(?P<at>\w+)/?(?P<file>.*))?"
)


def files_of(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


class MockHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.home = home  # the client's HF_HOME
        self.models, self.gated, self.downloaded = {}, set(), set()
        self.commit, self.history = COMMIT, {}  # the newest of every model; and `models` at earlier ones
        self.refusal = None  # the status and the message of every answer
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, models):
        self.history[self.commit] = dict(self.models)
        self.commit = hashlib.sha1(self.commit.encode()).hexdigest()
        self.models |= models

    def environment(self, **more):
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
        own |= {"HF_HOME": str(self.home), "HF_HUB_CACHE": str(self.home / "hub"), "HF_TOKEN": ""}
        return own | {"HF_TOKEN_PATH": str(self.home / "token"), "HF_HUB_DISABLE_TELEMETRY": "1"} | more

    def probe(self, folder=None, **more):
        """Points a rank at this hub, and lets it work in `folder`."""
        return partial(_set_environment, self.environment(**more), folder)

    def snapshot(self, name):
        return self.home / f"hub/models--{name.replace('/', '--')}/snapshots/{COMMIT}"


def _set_environment(environment, folder):
    from huggingface_hub import constants

    os.environ.update(environment)
    importlib.reload(constants)  # it read the environment before this rank was forked
    assert environment["HF_ENDPOINT"] == constants.ENDPOINT
    if folder:
        os.chdir(folder)


class _Handler(BaseHTTPRequestHandler):
    commit = COMMIT

    def do_GET(self):
        hub, asked = self.server, ROUTE.fullmatch(unquote(urlparse(self.path).path))
        if hub.refusal:
            return self.answer(hub.refusal[0], headers={"X-Error-Message": hub.refusal[1]})
        if not asked or asked["name"] not in hub.models:
            return self.answer(401)  # so that a stranger cannot tell a private model from a missing one
        self.commit = hub.commit if asked["at"] in (None, "main") else asked["at"]
        if self.commit not in (hub.commit, *hub.history):
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        folder = hub.history.get(self.commit, hub.models)[asked["name"]]
        if asked["kind"] == "tree":
            sizes = {file: (folder / file).stat().st_size for file in files_of(folder)}
            listing = [{"type": "file", "path": file, "size": size, "oid": COMMIT} for file, size in sizes.items()]
            return self.answer(200, json.dumps(listing).encode())
        if asked["api"]:
            return self.answer(200, json.dumps({"id": asked["name"], "sha": self.commit}).encode())
        if asked["name"] in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(403 if self.headers["Authorization"] else 401, headers={"X-Error-Code": "GatedRepo"})
        if not (folder / asked["file"]).is_file():
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        content = (folder / asked["file"]).read_bytes()
        hub.downloaded.add(asked["file"])
        return self.answer(200, content, {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'})

    do_HEAD = do_GET

    def answer(self, status, content=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(content), "X-Repo-Commit": self.commit, **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
