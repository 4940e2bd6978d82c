"""Keys, projects, limits and guards."""

import asyncio
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import nats
import pytest

import driver
from cluster import Api, until

DOCUMENT = json.loads((driver.ROOT / "openapi/luthier.json").read_text())
OPERATIONS = [(method.upper(), path) for path, item in DOCUMENT["paths"].items() for method in item]


def test_nothing_but_health_and_the_document_is_open(shared):
    services = shared.running()["services"]
    worker_token = (shared.data / "worker.token").read_text().strip()
    with httpx.Client(base_url=shared.api.url) as http:
        assert all(http.get(path).is_success for path in ["/healthz", "/readyz", "/openapi.json", "/docs/"])
        for method, path in [
            *OPERATIONS,
            ("GET", "/metrics"),
            ("GET", "/"),
            ("GET", "/docs%2f..%2fmetrics/../metrics"),
        ]:
            for key in [{}, {"Authorization": "Bearer wrong"}, {"Authorization": f"Bearer {worker_token}"}]:
                assert http.request(method, path, headers=key).status_code in (401, 429), (method, path)
        admin = shared.api.http.headers
        for path in ["/worker/v1/claim", "/%77orker/v1/claim"]:
            assert http.post(path, json={}, headers=admin).status_code == 401
        for path in ["/internal/pulse", "/api/v1/experiments/%2e%2e/pause"]:
            assert until(lambda path=path: {404: True}.get(http.post(path, headers=admin).status_code))
        assert (
            http.post(
                "/worker/v1/%2e%2e/%2e%2e/internal/pulse", headers={"Authorization": f"Bearer {worker_token}"}
            ).status_code
            == 404
        )
        for name in ("experiments", "datasets"):
            claimed = {**admin, "Luthier-Caller": "admin default"}
            assert http.get(f"http://{services[name]}/api/v1/{name}", headers=claimed).status_code == 401


def test_roles(api):
    viewer, editor = (
        Api(api.url, api.cli("keys", "create", role, f"--role={role}")[0]["key"]) for role in ("viewer", "editor")
    )
    bodies = {
        "keys": {"name": "a", "role": "admin"},
        "projects": {"name": "a"},
        "webhooks": {"url": "http://127.0.0.1/"},
    }
    for method, path in OPERATIONS:
        resource, path = path.split("/")[3], path.removeprefix("/api/v1/").replace("{id}", "x")
        is_admin_s = resource in bodies or (resource == "secrets" and method != "GET")
        for key, is_refused in [(viewer, is_admin_s or method != "GET"), (editor, is_admin_s)]:
            assert (key.http.request(method, path, json=bodies.get(resource)).status_code == 403) == is_refused, (
                method,
                path,
            )
    assert api.http.post("projects", json={"name": "a"}).status_code == 403


def test_a_revoked_key_loses_even_its_open_stream(api, runs):
    experiment, key = runs.submit({"resources.worker": "absent"}), api.post("keys", {"name": "a", "role": "admin"})
    holder = Api(api.url, key["key"])
    updates = holder.updates(experiment)
    next(updates)
    api.cli("keys", "revoke", key["id"])
    assert holder.http.get("experiments").status_code == 401
    api.post(f"experiments/{experiment}/cancel")
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        next(updates)
    revoked, last = api.cli("keys", "list")
    assert revoked["revoked_at"] and "key" not in last
    assert api.http.delete(f"keys/{last['id']}").status_code == 409


def test_one_project_s_key_reaches_nothing_of_another_s(shared, api, runs, receiver, model):
    experiment = api.get(f"experiments/{runs.finish()}")
    waiting = experiment["recipe"] | {"resources": {"worker": "absent"}}
    owned = {
        "sweeps": api.post("sweeps", {"recipe": waiting, "vary": {"data.validation": [0.2]}})["id"],
        "experiments": experiment["id"],
        "datasets": experiment["recipe"]["data"]["train"],
        "keys": api.items("keys")[0]["id"],
        "webhooks": api.post("webhooks", {"url": receiver.url})["id"],
        "secrets": api.http.put("secrets/hub", json={"value": "a"}).json()["id"],
    }
    owned["artifacts"] = api.post("artifacts", {"kind": "card", "experiment": experiment["id"]})["id"]
    owned["models"] = api.cli("models", "upload", model)[0]["id"]
    owned["publications"] = api.post("publications", {"artifact": owned["artifacts"], "secret": "hub"})["id"]
    api.post(f"publications/{owned['publications']}/cancel")
    before = {resource: api.items(resource) for resource in owned}
    for stranger in [shared.api.new_project(), shared.api]:
        stranger.http.headers["Luthier-Caller"] = f"admin {before['keys'][0]['project']}"
        for method, path in OPERATIONS:
            if "{id}" in path and method != "PUT":
                target = path.removeprefix("/api/v1/").replace("{id}", owned[path.split("/")[3]])
                query = {"path": "run.json"} if path.endswith("/file") else {}
                assert stranger.http.request(method, target, json={}, params=query).status_code == 404, (method, path)
        assert not {item["id"] for resource in owned for item in stranger.items(resource)} & set(owned.values())
        assert stranger.http.get("experiments/compare", params={"ids": experiment["id"]}).status_code == 404
        [outcome] = stranger.post("experiments/batch", {"action": "delete", "ids": [experiment["id"]]})["items"]
        assert outcome["error"]["status"] == 404
        assert stranger.http.post("experiments/evaluate", json={"model": experiment["id"]}).status_code == 404
        theirs = {
            "task": "chat",
            "model": experiment["id"],
            "data": {"train": stranger.upload("b.csv", b"a,b\n3,4")["id"]},
        }
        assert "no experiment" in stranger.http.post("experiments", json=theirs).json()["detail"]
        assert "no dataset" in stranger.http.post("experiments", json=experiment["recipe"]).json()["detail"]
        assert "no dataset" in stranger.post("experiments/check", experiment["recipe"])["errors"][0]["message"]
        assert (
            "no secret" in stranger.http.post("experiments", json=experiment["recipe"], params={"secret": "hub"}).text
        )
        stranger.upload("a.csv", b"a,b\n1,2")
    assert {resource: api.items(resource) for resource in owned} == before
    dataset = api.upload("b.csv", b"a,b\n1,2")["id"]
    until(lambda: dataset in [event["subject"] for event in receiver.events])
    assert {event["subject"] for event in receiver.events} <= {dataset, *owned.values()}


def test_only_allowed_folders_are_read(start, project, model, tmp_path):
    allowed, outside = tmp_path / "allowed", shutil.copytree(model, tmp_path / "allowed-not")
    inside, leaky = shutil.copytree(model, allowed / "model"), shutil.copytree(model, allowed / "leaky")
    (allowed / "link").symlink_to(outside)
    (leaky / "config.json").unlink()
    (leaky / "config.json").symlink_to(outside / "config.json")
    api = start(LUTHIER_ALLOW_FOLDER=str(allowed)).api
    recipe = json.loads(project.recipe.read_text())
    recipe["data"]["train"] = api.cli("datasets", "upload", project.folder / "rows.jsonl")[0]["id"]
    experiment = api.post("experiments", recipe | {"model": str(inside)})["id"]
    assert api.at_rest(experiment)["status"] == "succeeded"
    for path in [outside, allowed / "../allowed-not", allowed / "link", leaky, tmp_path / "absent", "../allowed-not"]:
        assert api.http.post("experiments", json=recipe | {"model": str(path)}).json()["errors"][0]["field"] == "model"
        assert api.post("experiments/check", recipe | {"model": str(path)})["errors"][0]["field"] == "model"
        assert api.http.post(f"experiments/{experiment}/clone", json={"set": [f"model={path}"]}).status_code == 422

    run = project.train({"model": outside})
    (run / "summary.json").unlink()
    assert (
        "--allow-folder" in api.attempt("experiments", "resume", api.cli("experiments", "upload", run)[0]["id"]).stderr
    )
    for name in ["../a", "/a", "model/../../a", ".hidden"]:
        parts = [("file", ("run.json", b"{}")), ("file", (name, b""))]
        assert api.http.post("experiments/import", data={"recipe": json.dumps(recipe)}, files=parts).status_code == 422
        assert api.http.get(f"experiments/{experiment}/file", params={"path": name}).status_code == 404


def test_limits_and_private_addresses(start, receiver):
    cluster = start("--no-worker", LUTHIER_RATE_LIMIT="20", LUTHIER_UPLOAD_LIMIT_MIB="1")
    api, busy = cluster.api, cluster.api.new_project()
    with ThreadPoolExecutor(8) as pool:
        refusal = until(
            lambda: [reply for reply in pool.map(busy.http.get, ["workers"] * 50) if reply.status_code == 429]
        )[0]
    assert refusal.headers["Retry-After"] == "1"

    assert api.http.post("experiments", json={"name": "a" * 2**20}).status_code == 413
    assert api.http.post("datasets", files={"file": ("a.csv", b"a" * 2**20)}).status_code == 413
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.csv"\r\n\r\n'
    unmeasured = {
        "content": iter([head, b"a" * 2**20, b"\r\n--b--\r\n"]),
        "headers": {"Content-Type": "multipart/form-data; boundary=b"},
    }
    assert api.http.post("datasets", **unmeasured).status_code == 413
    nested = {"content": b"[" * 100_000, "headers": {"Content-Type": "application/json"}}
    assert api.http.post("experiments", **nested).status_code == 400

    assert "private address" in api.attempt("webhooks", "create", receiver.url).stderr
    webhook = api.post("webhooks", {"url": receiver.url.replace("127.0.0.1", "localhost")})["id"]
    api.upload("a.csv", b"a,b\n1,2")
    error = until(lambda: [item["error"] for item in api.items(f"webhooks/{webhook}/deliveries") if item["error"]])[0]
    assert "private address" in error and receiver.requests == []


def test_the_private_servers_are_closed_to_other_users(shared):
    running = shared.running()
    assert shared.sql("SHOW listen_addresses") == [("",)]
    socket_folder = shared.sql("SHOW unix_socket_directories")[0][0].strip('"')
    assert all(os.stat(path).st_mode & 0o077 == 0 for path in [shared.data, socket_folder, *shared.data.iterdir()])
    token, address = running["nats_url"].removeprefix("nats://").split("@")
    assert address.startswith("127.0.0.1:")
    with pytest.raises(Exception, match="Authorization"):
        asyncio.run(nats.connect(f"nats://{address}", allow_reconnect=False))
    command_lines = "".join(Path(f"/proc/{pid}/cmdline").read_text() for pid in running["processes"].values())
    assert "nats-server" in command_lines and token not in command_lines and shared.api.key not in command_lines
    second = driver.run("up", "--data-dir", shared.data, "--port=0", env=shared.env)
    assert second.returncode == 2 and "another `luthier up`" in second.stderr
