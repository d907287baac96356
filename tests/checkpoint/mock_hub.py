"""Just enough of the Hub's HTTP interface, on loopback, to serve a model and an adapter."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPO = "owner/model"
ADAPTER = "owner/adapter"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.refs = {}
        self.requests = []
        self.downloads = []
        self.gated = False
        self.failure = None
        """An HTTP status to answer everything with, "drop" to hang up, or "stall" to say nothing."""
        self.hiccups = {}
        """HTTP statuses to answer once, by a part of the path."""
        self._closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def publish(self, folder, ref="main", repo=REPO):
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
        self.refs[repo, ref] = commit
        return commit

    def close(self):
        self._closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.failure == "stall":
            hub._closing.wait()
        if hub.failure in ("stall", "drop"):
            return None
        if hub.failure:
            return self._reply(hub.failure)
        if hiccup := next((part for part in hub.hiccups if part in self.path), None):
            return self._reply(hub.hiccups.pop(hiccup))
        route = re.match(rf"(?:/api/models)?/({REPO}|{ADAPTER})/(?:revision|resolve)/([^/?]+)/?([^?]*)", self.path)
        if not route:
            return self._reply(401, error="RepoNotFound")
        repo, revision, file = map(unquote, route.groups())
        commit = hub.refs.get((repo, revision), revision)
        if commit not in hub.commits:
            return self._reply(404, error="RevisionNotFound")
        files = hub.commits[commit]
        if not file:
            sizes = {name: {"size": len(data)} if "blobs=true" in self.path else {} for name, data in files.items()}
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} | sizes[name] for name in files]}
            return self._reply(200, json.dumps(info).encode())
        if hub.gated:
            return self._reply(401, error="GatedRepo")
        if self.command == "GET":
            hub.downloads.append(file)
        return self._reply(200, files[file], commit=commit)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass

    def _reply(self, status, body=b"", error="", commit=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
