"""The queue, devices, and what workers keep."""

import fcntl
import subprocess
from pathlib import Path

import httpx

import driver
from cluster import until
from fake_hub import TOKEN
from random_models import conversations
from runs import ENDLESS, Runs, engine_of


def test_the_queue_is_first_in_first_out_within_a_priority_and_says_why_a_run_waits(start, project):
    cluster = start("--no-worker")
    api, runs = cluster.api, Runs(cluster.api, project)
    blocker = runs.submit(ENDLESS)
    assert api.get(f"experiments/{blocker}")["reason"] == "no worker is connected"
    # Two workers on one host share its CPU.
    for name in ("a", "b"):
        cluster.worker(name, lock_dir=cluster.folder, worker_labels="lab")
    runs.saved(blocker)
    with (cluster.folder / "luthier-cpu.lock").open() as lock:
        assert subprocess.run(["flock", "--nonblock", lock.name, "true"]).returncode == 1

    wishes = [
        {"resources.worker": "c"},
        {"resources.threads": 1000},
        {"resources.memory_gib": 1e6},
        {"resources.device": "cuda"},
    ]
    choosy = [runs.submit(wish, "--priority=9") for wish in wishes]
    low, first, second, high = (
        runs.submit({"resources.worker": "lab"}, f"--priority={priority}") for priority in (-1, 0, 0, 1)
    )
    assert all("no connected worker has" in api.get(f"experiments/{id}")["reason"] for id in choosy)
    api.cli("experiments", "cancel", *choosy[1:])
    assert (
        api.get(f"experiments/{second}")["reason"] == "every device that suits it is busy; its place in the queue is 4"
    )
    assert [device["busy"] for device in api.cli("workers")] == [True, True]
    api.post(f"experiments/{blocker}/cancel")
    api.at_rest(low)
    spans = cluster.sql("SELECT id, started_at, finished_at FROM experiments.experiments WHERE attempts > 0 ORDER BY 2")
    assert [id for id, _, _ in spans] == [blocker, high, first, second, low]
    assert all(api.get(f"experiments/{id}")["attempts"] == 1 for id, _, _ in spans)

    # Whoever holds the host's lock has the device.
    (cluster.folder / "c").mkdir()
    with (cluster.folder / "c/luthier-cpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cluster.worker("c")
        api.when(choosy[0], lambda state: "busy" in state["reason"])
    assert api.at_rest(choosy[0])["worker"] == "c"


def test_gpus_are_announced_and_given_to_the_runs_that_ask(start, project):
    cluster = start("--no-worker", LUTHIER_RETRY_LIMIT="1")
    api, runs, library = cluster.api, Runs(cluster.api, project), cluster.folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("nvml.c")], check=True)
    del cluster.env["LUTHIER_DEVICES"]
    cluster.env.pop("CUDA_VISIBLE_DEVICES", None)
    cluster.env["LD_LIBRARY_PATH"] = str(cluster.folder)
    cluster.worker("rig")
    until(lambda: [device["busy"] for device in api.items("workers")] == [False] * 3)
    gpus = [(device["name"], device["model"], device["memory_bytes"] >> 30) for device in api.items("workers")[1:]]
    assert gpus == [("cuda:0", "Test G100", 16), ("cuda:1", "Test G200", 32)]
    for resources, devices in [
        ({"device": "cpu"}, ["cpu"]),
        ({}, ["cuda:0", "cuda:1"]),
        ({"device": "cuda:0"}, ["cuda:0"]),
        ({"worker": "g200"}, ["cuda:1"]),
        ({"device": "cuda", "memory_gib": 20}, ["cuda:1"]),
    ]:
        assert api.at_rest(runs.submit({"resources": resources}))["device"] in devices
    [check] = api.cli(*runs.arguments({"resources": {"worker": "G100"}, "training.precision": "auto"}, "--check"))
    assert (check["memory"]["device"], check["memory"]["precision"]) == ("cuda", "fp16")


def test_the_cache_keeps_to_its_budget(start, project):
    rows, tokens = project.write_rows(conversations(370)), project.folder / "tokens"
    driver.results("data", "prepare", project.recipe, env={"LUTHIER_CACHE_DIR": str(tokens)})
    one_dataset = sum(file.stat().st_size for file in [rows, *tokens.rglob("*")] if file.is_file())
    cluster = start(LUTHIER_CACHE_GIB=str(2.1 * one_dataset / 2**30))
    runs, cache, ids = Runs(cluster.api, project), cluster.data / "worker/cache/datasets", {}
    for seed in [1, 2, 1, 3]:
        project.write_rows(conversations(370, seed))
        ids[seed] = cluster.api.get(f"experiments/{runs.finish({'training.steps': 1})}")["recipe"]["data"]["train"]
    until(lambda: {entry.name for entry in cache.iterdir()} == {ids[1], ids[3]})


def test_a_secret_opens_a_private_model_for_its_project_alone_and_shows_nowhere(start, project, hub, receiver):
    # The machine's own token, which would open the model, must not be used.
    cluster = start("--allow-network=127.0.0.1", LUTHIER_LOG="trace", **hub.env)
    api, runs, settings = cluster.api, Runs(cluster.api, project), {"model": "maker/tiny"}
    api.post("webhooks", {"url": receiver.url})
    assert "no secret `hub`" in api.attempt(*runs.arguments(settings, "--secret=hub")).stderr
    api.cli("secrets", "set", "hub", input=f"{TOKEN}\n")
    assert api.cli(*runs.arguments(settings, "--secret=hub", "--check"))[0]["rows"]
    assert not any("safetensors" in path for _, path, _ in hub.requests)
    experiment = runs.submit(settings | ENDLESS, "--secret=hub")
    runs.saved(experiment)
    worker = cluster.pid("trainer")
    seen = [Path(f"/proc/{engine_of(worker)}/{part}").read_bytes() for part in ("cmdline", "environ")]
    for variable in (b"DATABASE_URL", b"NATS_URL", b"LUTHIER_SECRET", b"API_KEY"):
        assert variable not in Path(f"/proc/{worker}/environ").read_bytes()
    api.post(f"experiments/{experiment}/pause")
    pinned = api.at_rest(experiment)["recipe"]["model"]
    assert pinned == f"maker/tiny@{'a' * 40}"

    other = Runs(api.new_project(), project)
    for model in ("maker/tiny", pinned):
        state = other.api.at_rest(other.submit({"model": model}))
        assert (state["status"], state["attempts"]) == ("failed", 1) and "private or gated" in state["error"]
        assert other.api.attempt(*other.arguments({"model": model}, "--check")).returncode == 2

    paths = ["secrets", *(f"experiments/{experiment}{part}" for part in ("", "/logs", "/events"))]
    seen += [api.http.get(path).content for path in paths] + [body for _, _, body in receiver.requests]
    seen += [api.http.put("secrets/hub", json=body).content for body in (TOKEN, {TOKEN: 1}, {"value": [TOKEN]})]
    seen += [httpx.get(f"{api.url}/metrics", headers=api.http.headers).content]
    cluster.__exit__()
    # Postgres, NATS, the blobs, the caches and every log.
    seen += [path.read_bytes() for path in cluster.data.rglob("*") if path.is_file()]
    assert not any(secret.encode() in text for text in seen for secret in (TOKEN, api.key, other.api.key))
