"""Models by Hub id, from a stand-in for the Hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import snapshot_download

import driver
import reference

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


@pytest.fixture
def hub(tmp_path, tiny):
    folder = shutil.copytree(tiny("llama"), tmp_path / "published", ignore=shutil.ignore_patterns("*.safetensors"))
    reference.load(tiny("llama")).save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    hub = Hub(folder, tmp_path / "home")
    yield hub
    hub.stop()


def test_a_private_sharded_model_is_cached_pinned_and_used_offline(project, hub):
    settings = {"model": "maker/tiny"}
    run = project.train(settings, env=hub.env)
    assert reference.weight_bytes(run) == reference.weight_bytes(project.train({}, "from-folder"))
    assert f"maker/tiny@{'a' * 40}" in (run / "recipe.yaml").read_text()
    assert {token for is_storage, _, token in hub.requests if is_storage} == {None}
    assert not any(TOKEN.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())
    cached = snapshot_download("maker/tiny", cache_dir=hub.env["HF_HUB_CACHE"], local_files_only=True)
    assert reference.load(cached).config.model_type == "llama"

    hub.commit, hub.requests = "b" * 40, []
    assert "already finished" in project.attempt(settings, env=hub.env).stderr
    project.train(settings, "offline", env={**hub.env, "HF_HUB_OFFLINE": "1"})
    assert not hub.requests
    assert "b" * 40 in (project.train(settings, "newer", env=hub.env) / "recipe.yaml").read_text()
    hub.stop()
    assert driver.results("chat", "maker/tiny", "--prompt=a", "--max-new-tokens=1", env=hub.env)[0]["tokens"] == 1


@pytest.mark.parametrize(
    ("model", "env", "message"),
    [
        ("maker/absent", {}, "check the name"),
        ("maker/tiny", {"HF_TOKEN": ""}, "set HF_TOKEN"),
        ("maker/tiny", {"HF_HUB_OFFLINE": "1"}, "not in the cache"),
    ],
)
def test_a_missing_model_is_explained(project, hub, model, env, message):
    done = project.attempt({"model": model}, env={**hub.env, **env})
    assert done.returncode == 2 and model in done.stderr and message in done.stderr and TOKEN not in done.stderr


def test_an_unsupported_model_is_refused_before_its_weights_download(project, hub):
    reference.edit_json(hub.folder / "config.json", model_type="mamba")
    done = project.attempt({"model": "maker/tiny"}, env=hub.env)
    assert done.returncode == 2 and "`mamba` is not supported" in done.stderr
    assert not any("safetensors" in path for _, path, _ in hub.requests)
