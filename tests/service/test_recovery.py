"""No run is lost: real processes are killed, frozen and cut off."""

import json
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import driver
from cluster import children, is_alive, until
from runs import ENDLESS, LONG_RUN, Runs, engine_of

LEASE = 6


def test_a_killed_worker_s_run_resumes_elsewhere_and_live_clients_rewind(start, project, unbroken):
    cluster = start("--no-worker")
    runs, first = Runs(cluster.api, project), cluster.worker("first")
    experiment = runs.submit(LONG_RUN)
    with ThreadPoolExecutor() as pool:
        live = pool.submit(list, cluster.api.updates(experiment))
        runs.saved(experiment)
        # Steps past the stored checkpoint, whatever the timing: no later one can be stored.
        blobs = cluster.data / "blobs"
        away = blobs.rename(cluster.folder / "away")
        until(lambda: "waiting on the worker" in runs.log(experiment))
        engine = engine_of(first.pid)
        first.kill()
        until(lambda: not is_alive(engine))
        away.rename(blobs)
        cluster.worker("second")
        state = runs.assert_same_as(experiment, unbroken())
    assert (state["worker"], state["attempts"]) == ("second", 2)
    assert "exactly" in runs.log(experiment)

    seen, rewinds = [], 0
    for _, update in live.result():
        if update["type"] == "rewind":
            seen, rewinds = [step for step in seen if step <= update["step"]], rewinds + 1
        elif update["type"] == "step":
            seen.append(update["step"])
    assert (seen, rewinds) == (list(range(1, LONG_RUN["training.steps"] + 1)), 1)


def test_sigterm_saves_and_hands_back_and_a_restart_needs_no_lease_to_run_out(start, project, unbroken):
    cluster = start("--no-worker", LUTHIER_LEASE_SECONDS="3600")
    runs, worker = Runs(cluster.api, project), cluster.worker("one")
    experiment = runs.submit(LONG_RUN)
    runs.saved(experiment)
    worker.terminate()
    assert worker.wait() == 0
    state = cluster.api.get(f"experiments/{experiment}")
    assert (state["status"], state["reason"]) == ("queued", "no worker is connected")
    assert cluster.api.items(f"experiments/{experiment}/checkpoints")[-1]["step"] == state["step"]

    worker = cluster.worker("one")
    runs.saved(experiment, after=state["step"])
    assert "went back" not in runs.log(experiment)
    worker.kill()
    worker.wait()
    cluster.worker("one")
    assert runs.assert_same_as(experiment, unbroken())["attempts"] == 3


def test_a_frozen_worker_changes_nothing_when_it_wakes(start, project, unbroken):
    cluster = start("--no-worker")
    api, runs, frozen = cluster.api, Runs(cluster.api, project), cluster.worker("frozen")
    experiment = runs.submit(LONG_RUN)
    runs.saved(experiment)
    [(token,)], engine = cluster.sql("SELECT token FROM experiments.experiments"), engine_of(frozen.pid)
    frozen.send_signal(signal.SIGSTOP)
    cluster.worker("second")
    assert runs.assert_same_as(experiment, unbroken())["worker"] == "second"

    def everything():
        parts = [api.get(f"experiments/{experiment}{part}") for part in ("", "/files", "/metrics", "/logs")]
        return parts, list(api.updates(experiment))

    before = everything()
    frozen.send_signal(signal.SIGCONT)
    until(lambda: not is_alive(engine))
    worker_token = (cluster.data / "worker.token").read_text().strip()
    headers = {"Authorization": f"Bearer {worker_token}", "Luthier-Attempt": token}
    with httpx.Client(base_url=f"{api.url}/worker/v1/attempt", headers=headers) as stale:
        assert stale.post("commit", json={"ending": "stopped"}).status_code == 410
        assert stale.put("blob", params={"path": "run.json"}, content=b"{}").status_code == 410
    assert everything() == before
    stored = api.items(f"experiments/{experiment}/files")
    until(lambda: len(list((cluster.data / "blobs/runs").iterdir())) == len(stored))


@pytest.mark.parametrize("victim", ["postgres", "experiments", "gateway"])
def test_an_outage_longer_than_the_lease_costs_a_run_nothing(start, project, unbroken, victim):
    cluster = start()
    runs = Runs(cluster.api, project)
    experiment = runs.submit(LONG_RUN)
    command = driver.command("experiments", "watch", experiment, "--json")
    with subprocess.Popen(command, env=os.environ | cluster.api.env, stdout=subprocess.PIPE) as watcher:
        runs.saved(experiment)
        # A second worker would take the run at once, were its lease to run out.
        cluster.worker("idle")
        folder = cluster.data / "worker/run-cpu"
        with cluster.without(victim):
            began, most_waiting = time.monotonic(), 0
            while time.monotonic() < began + LEASE + 2 or not (folder / "run/summary.json").exists():
                most_waiting = max(most_waiting, len(list(folder.glob("waiting-*"))))
                time.sleep(0.01)
        # One being sent, one waiting, and one being made.
        assert 1 <= most_waiting <= 3
        assert runs.assert_same_as(experiment, unbroken())["attempts"] == 1
        assert watcher.wait() == 0


def test_every_accepted_request_completes_whichever_process_is_killed(start, project):
    cluster = start("--no-worker")
    api, runs = cluster.api, Runs(cluster.api, project)
    recipe = api.get(f"experiments/{runs.submit({'training.steps': 1})}")["recipe"]
    is_over = False

    def insist(path, key, **request):
        """As a client should: the same Idempotency-Key, until there is an answer."""
        reply = until(
            lambda: (
                (reply := api.http.post(path, headers={"Idempotency-Key": key}, **request)).status_code != 503 and reply
            )
        )
        return reply.raise_for_status().json()["id"]

    def create(thread):
        made = []
        while not is_over:
            key = f"{thread}-{len(made)}"
            rows = "".join(json.dumps({"prompt": f"{key} {row}", "answer": "yes"}) + "\n" for row in range(4))
            dataset = insist("datasets", f"d{key}", files={"file": ("rows.jsonl", rows.encode())})
            until(lambda dataset=dataset: api.http.get(f"datasets/{dataset}").json().get("status") == "ready")
            made.append(
                (dataset, insist("experiments", f"e{key}", json=recipe | {"data": recipe["data"] | {"train": dataset}}))
            )
            time.sleep(0.01)
        return made

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(create, thread) for thread in range(3)]
        try:
            for victim in ["gateway", "experiments", "datasets", "postgres", "nats"]:
                count = len(until(lambda: api.items("experiments", limit=1000)))
                until(lambda count=count: len(api.items("experiments", limit=1000)) > count + 3)
                cluster.kill(victim)
        finally:
            is_over = True
    datasets, experiments = zip(*[pair for client in clients for pair in client.result()], strict=True)
    for path, made in [("datasets", datasets), ("experiments", experiments)]:
        assert sorted(item["id"] for item in api.items(path, limit=1000)[:-1]) == sorted(made)
    assert all(api.http.delete(f"datasets/{dataset}").status_code == 409 for dataset in datasets)
    api.http.patch(f"experiments/{experiments[-1]}", json={"priority": 1}).raise_for_status()
    cluster.worker("late")
    assert api.at_rest(experiments[-1])["status"] == "succeeded"


def test_the_platform_recovers_from_being_killed_and_stops_cleanly(start, project, unbroken):
    cluster = start()
    runs = Runs(cluster.api, project)
    experiment = runs.submit(LONG_RUN)
    for how in [signal.SIGKILL, signal.SIGTERM]:
        runs.saved(experiment, after=cluster.api.get(f"experiments/{experiment}")["step"])
        family = [pid for child in children(cluster.up.pid) for pid in (child, *children(child))]
        cluster.up.send_signal(how)
        assert cluster.up.wait() == (0 if how == signal.SIGTERM else -how)
        until(lambda family=family: not any(map(is_alive, family)))
        cluster.__enter__()
    assert runs.assert_same_as(experiment, unbroken())["attempts"] == 3
    assert "handed it back" in runs.log(experiment)


def test_hung_and_crashed_engines_are_restarted_for_as_long_as_they_make_progress(start, project, unbroken):
    cluster = start(LUTHIER_STALL_SECONDS="4", LUTHIER_RETRY_LIMIT="1")
    runs, step = Runs(cluster.api, project), 0
    experiment = runs.submit(LONG_RUN)
    for attempt, how in enumerate([signal.SIGSTOP, signal.SIGKILL, signal.SIGKILL], start=2):
        runs.saved(experiment, after=step)
        os.kill(engine_of(cluster.pid("trainer")), how)
        cluster.api.when(experiment, lambda state, attempt=attempt: state["attempts"] == attempt)
        step = cluster.api.items(f"experiments/{experiment}/checkpoints")[-1]["step"]
    assert runs.assert_same_as(experiment, unbroken())["attempts"] == 4
    assert "the engine hung" in runs.log(experiment)


def test_attempts_without_progress_run_out_and_a_run_s_own_fault_is_final(start, project):
    cluster = start(LUTHIER_RETRY_LIMIT="2")
    api, runs = cluster.api, Runs(cluster.api, project)
    experiment = runs.submit(ENDLESS | {"training.checkpoint_every": 10**8})
    for attempt in (1, 2):
        until(lambda attempt=attempt: runs.log(experiment).count("parameters on cpu") == attempt)
        os.kill(engine_of(cluster.pid("trainer")), signal.SIGKILL)
    state = api.at_rest(experiment)
    assert (state["status"], state["attempts"]) == ("failed", 2) and "memory ran out" in state["error"]
    api.post(f"experiments/{experiment}/retry")
    api.when(experiment, lambda state: state["status"] == "running" and state["error"] is None)
    api.http.delete(f"experiments/{experiment}").raise_for_status()

    for change, cause in [
        ({"training.learning_rate": 1e30}, "finite"),
        ({"lora.targets": ["absent"]}, "cannot take an adapter"),
    ]:
        state = api.at_rest(runs.submit(change))
        assert (state["status"], state["attempts"]) == ("failed", 1) and cause in state["error"]


def test_a_checkpoint_that_the_store_damaged_gives_way_to_the_one_before(start, project, unbroken):
    cluster = start()
    api, runs = cluster.api, Runs(cluster.api, project)
    experiment = runs.submit(LONG_RUN)
    runs.saved(experiment, after=LONG_RUN["training.checkpoint_every"])
    api.post(f"experiments/{experiment}/pause")
    path = f"checkpoints/step-{api.at_rest(experiment)['step']:06}/optimizer.safetensors"
    [(key,)] = cluster.sql("SELECT blob FROM experiments.files WHERE path = %s", path)
    blob = cluster.data / "blobs" / key
    blob.write_bytes(blob.read_bytes()[:-4] + b"rot!")
    api.post(f"experiments/{experiment}/resume")
    runs.assert_same_as(experiment, unbroken())
    assert "is damaged" in runs.log(experiment)


def test_a_passing_fault_in_the_store_or_the_database_costs_no_step(start, project, unbroken):
    cluster = start(LUTHIER_RETRY_LIMIT="1")
    api, runs, blobs = cluster.api, Runs(cluster.api, project), cluster.data / "blobs"
    experiment = runs.submit(LONG_RUN)
    runs.saved(experiment)
    cluster.sql("ALTER TABLE experiments.updates RENAME TO away")
    until(lambda: "a report was refused" in (cluster.data / "logs/trainer.log").read_text())
    cluster.sql("ALTER TABLE experiments.away RENAME TO updates")
    api.post(f"experiments/{experiment}/pause")
    assert api.at_rest(experiment)["attempts"] == 1

    # The volume is not mounted when the platform starts.
    cluster.__exit__()
    real = blobs.rename(blobs.with_name("real"))
    blobs.mkdir()
    cluster.__enter__()
    assert api.http.post("datasets", files={"file": ("a.csv", b"a")}).status_code == 503
    real.rename(blobs)

    stored = cluster.sql("SELECT blob FROM experiments.files WHERE path LIKE '%safetensors'")
    hidden = [(blobs / key).rename(blobs / f"{key}.hidden") for (key,) in stored]
    api.post(f"experiments/{experiment}/resume")
    assert "none of its checkpoints" in api.at_rest(experiment)["error"]
    for blob in hidden:
        blob.rename(blob.with_suffix(""))
    api.post(f"experiments/{experiment}/retry")
    runs.assert_same_as(experiment, unbroken())
    assert "went back" not in runs.log(experiment)


def test_a_run_is_not_extended_on_other_data_and_a_worker_s_own_fault_does_not_fail_it(start, project):
    cluster = start("--no-worker")
    api, run = cluster.api, project.train()
    project.write_rows([{"prompt": "the neck", "answer": "no"}])
    extended = api.post(f"experiments/{api.cli('experiments', 'upload', run)[0]['id']}/extend", {"steps": 2})["id"]
    cluster.worker("unfit", allow_folder=cluster.folder / "absent")
    api.when(extended, lambda state: state["attempts"] == 2)
    cluster.worker("fit")
    assert "tokens differ" in api.at_rest(extended)["error"]


def test_a_copied_backup_starts_but_not_without_its_secret(start, tmp_path):
    first = start("--no-worker")
    dataset = first.api.upload("a.csv", b"a,b\n1,2")
    assert first.api.http.delete(f"datasets/{dataset['id']}", params={"dry_run": True}).status_code == 422
    first.__exit__()
    for name in ("postgres", "blobs"):
        shutil.copytree(first.data / name, tmp_path / "copy/data" / name)
    assert "secret is missing" in driver.run("up", "--data-dir", tmp_path / "copy/data", "--port=0").stderr
    shutil.copy(first.data / "secret", tmp_path / "copy/data")
    assert start("--no-worker", name="copy").api.http.get(f"datasets/{dataset['id']}/content").content == b"a,b\n1,2"


def test_nats_can_be_restarted_and_wiped_during_a_run(start, project, unbroken, receiver):
    cluster = start("--allow-network=127.0.0.1")
    api, runs = cluster.api, Runs(cluster.api, project)
    api.post("webhooks", {"url": receiver.url})
    experiment = runs.submit(LONG_RUN)
    runs.saved(experiment)
    cluster.kill("nats", signal.SIGINT)
    until(lambda: receiver.of_type("experiment.checkpoint"))
    with cluster.without("nats"):
        shutil.rmtree(cluster.data / "nats")
        later = runs.submit()
        assert api.at_rest(later)["status"] == "succeeded"
    assert runs.assert_same_as(experiment, unbroken())["attempts"] == 1

    outboxes = "SELECT event->>'id' FROM experiments.outbox UNION SELECT event->>'id' FROM datasets.outbox"
    recorded = sorted(id for (id,) in cluster.sql(outboxes))
    until(lambda: sorted(event["id"] for event in receiver.stream(cluster)) == recorded)
    until(lambda: len(receiver.events) >= len(recorded))
    assert sorted(event["id"] for event in receiver.events) == recorded
