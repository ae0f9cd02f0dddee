"""A mock Hugging Face Hub on loopback, for cases that the real one cannot produce."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "org/model"


def commit_of(name):
    return hashlib.sha1(name.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        action, _, rest = path.partition(f"/{REPO}")[2].lstrip("/").partition("/")
        revision, _, name = (rest or "main").partition("/")
        commits = {key: commit_of(n) for n in hub.revisions for key in (n, commit_of(n))}
        if f"/{REPO}" not in path:
            return self.reply(404, headers={"x-error-code": "RepoNotFound"})
        if revision not in commits:
            return self.reply(404, headers={"x-error-code": "RevisionNotFound"})
        folder = next(f for n, f in hub.revisions.items() if commit_of(n) == commits[revision])
        files = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}
        oids = {n: hashlib.sha1(file.read_bytes()).hexdigest() for n, file in files.items()}
        if action == "tree":
            tree = [
                {"type": "file", "path": n, "size": file.stat().st_size, "oid": oids[n]}
                for n, file in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if action != "resolve":
            siblings = [{"rfilename": name} for name in files]
            info = {"id": REPO, "sha": commits[revision], "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if hub.token and self.headers["authorization"] != f"Bearer {hub.token}":
            return self.reply(401, headers={"x-error-code": "GatedRepo"})
        hub.open.wait(120)
        headers = {"etag": f'"{oids[name]}"', "x-repo-commit": commits[revision]}
        return self.reply(200, files[name].read_bytes(), headers)

    do_HEAD = do_GET

    def reply(self, status, body=b"{}", headers=None):
        self.send_response(status)
        for name, value in {"content-length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def hub_serving(home, revisions, token=None):
    """Yields a mock Hub. Its `env` points a process at it; downloads stall until `open` is set."""
    hub = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    hub.revisions, hub.token, hub.open = revisions, token, threading.Event()
    hub.open.set()
    hub.env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN": "",
    }
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    try:
        yield hub
    finally:
        hub.open.set()
        hub.shutdown()
        hub.server_close()
