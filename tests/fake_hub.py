"""A stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_madeUpForThisTest"


class Handler(BaseHTTPRequestHandler):
    """One private model. Weights redirect to a second server, as the Hub's do."""

    def do_GET(self):
        hub, is_storage = self.server.hub, self.server is self.server.hub.storage
        hub.requests.append((is_storage, self.path, self.headers.get("Authorization")))
        name = self.path.split("?")[0].rsplit("/", 1)[-1]
        if is_storage:
            return self.reply(200, (hub.folder / name).read_bytes())
        if self.headers.get("Authorization") != f"Bearer {TOKEN}" or "/maker/tiny" not in self.path:
            return self.reply(401, b"{}")
        if self.path.startswith("/api/"):
            files = [{"rfilename": path.name} for path in hub.folder.iterdir()]
            return self.reply(200, json.dumps({"id": "maker/tiny", "sha": hub.commit, "siblings": files}).encode())
        body = (hub.folder / name).read_bytes()
        commit, etag = self.path.split("/")[-2], f'"{hashlib.sha256(body).hexdigest()}"'
        if not name.endswith(".safetensors"):
            return self.reply(200, body, {"ETag": etag, "X-Repo-Commit": commit})
        moved = {"Location": f"http://127.0.0.1:{hub.storage.server_port}/{name}", "X-Linked-Size": len(body)}
        return self.reply(302, b"", {**moved, "X-Linked-Etag": etag, "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub:
    def __init__(self, folder, home):
        self.folder, self.commit, self.requests = folder, "a" * 40, []
        self.api, self.storage = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
        for server in (self.api, self.storage):
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.api.server_port}", "HF_TOKEN": TOKEN}
        self.env |= {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "NO_PROXY": "127.0.0.1"}

    def stop(self):
        for server in (self.api, self.storage):
            server.shutdown()
            server.server_close()
