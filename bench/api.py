"""The platform's speed: starting a run, training, reads beside MLflow, large lists and charts, and large files."""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import httpx

import driver
from cluster import Cluster, free_port, peak_mib, until

RUNS = 3
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = driver.ROOT / "examples/tickets.yaml"
SHORT_RUN = ["--set=training.steps=1", "--set=data.validation=none", "--set=evaluation={}"]


def show(what: str, figure: str, target: str = "") -> None:
    print(f"{what:58}{figure:>18}   {target}", flush=True)


def milliseconds(call: Callable[[], object]) -> float:
    """The median of nine calls, after one to warm up."""
    times = []
    for _ in range(10):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1000


def start(cluster: Cluster, _: argparse.Namespace) -> None:
    api, delays = cluster.api, []
    recipe = api.cli("submit", EXAMPLE, *SHORT_RUN, "--wait")[0]["recipe"] | {"model": MODEL}
    for _run in range(RUNS):
        time.sleep(1)
        began = time.perf_counter()
        experiment = api.post("experiments", recipe)["id"]
        next(update for _id, update in api.updates(experiment) if update["type"] == "started")
        delays.append(time.perf_counter() - began)
        api.at_rest(experiment)
    show("submit to the first step, as a client sees it", f"{statistics.median(delays):.2f} s", "under 1 s")


def training(cluster: Cluster, arguments: argparse.Namespace) -> None:
    settings = {"model": MODEL, "data.train": arguments.data.resolve(), "data.limit": 56, "data.max_length": 512}
    recipe = [Path(__file__).with_name("sft.yaml"), *driver.assignments(settings)]
    local, remote = [], []
    for run in range(arguments.pairs):
        # The platform is stopped meanwhile, so that its idle work is no burden on the local run.
        cluster.__exit__()
        local.append(driver.results("train", *recipe, "--output", cluster.folder / f"run{run}")[0]["tokens_per_second"])
        cluster.__enter__()
        remote.append(cluster.api.cli("submit", *recipe, "--wait")[0]["summary"]["tokens_per_second"])
        print(f"local {local[-1]:.0f}, platform {remote[-1]:.0f} tokens a second", file=sys.stderr)
    ours, theirs = statistics.median(remote), statistics.median(local)
    show("training, tokens a second: platform, local", f"{ours:.0f}, {theirs:.0f}")
    show("  platform / local", f"{ours / theirs:.3f}", "at least 0.97")


def load(url: str, key: str) -> float:
    command = ["wrk", "-t1", "-c32", "-d5s", "--timeout=5s", f"-HAuthorization: Bearer {key}", url]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in report:
        sys.exit(f"some requests failed:\n{report}")
    return float(re.findall(r"Requests/sec:\s*([\d.]+)", report)[0])


def reads(cluster: Cluster, _: argparse.Namespace) -> None:
    api, port = cluster.api, free_port()
    experiment = api.cli("submit", EXAMPLE, *SHORT_RUN, "--wait")[0]
    cluster.sql("CREATE DATABASE mlflow")
    store = (
        cluster.running()["database_url"].replace("postgres:", "postgresql+psycopg2:").replace("/postgres?", "/mlflow?")
    )
    command = [
        str(Path(sys.executable).with_name("mlflow")),
        "server",
        "--backend-store-uri",
        store,
        "--host=127.0.0.1",
    ]
    command += [f"--port={port}", f"--workers={os.cpu_count()}", "--uvicorn-opts=--no-access-log"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (cluster.folder / "mlflow.log").open("w") as log:
        peer = subprocess.Popen(
            command, env=os.environ | quiet, cwd=cluster.folder, stdout=log, stderr=log, start_new_session=True
        )
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}/api/2.0/mlflow", trust_env=False) as mlflow:
            made = until(lambda: mlflow.post("runs/create", json={"experiment_id": "0"}).raise_for_status().json())
            # The same record: the run's settings and its latest figures.
            run, settings = made["run"]["info"]["run_id"], experiment["recipe"]
            parameters = [{"key": key, "value": json.dumps(value)} for key, value in settings.items()]
            metrics = [{"key": "loss", "value": experiment["loss"], "timestamp": 0, "step": 1}]
            mlflow.post(
                "runs/log-batch", json={"run_id": run, "params": parameters, "metrics": metrics}
            ).raise_for_status()
        urls = [f"{api.url}/api/v1/experiments/{experiment['id']}", f"{mlflow.base_url}runs/get?run_id={run}"]
        rates = [[load(url, api.key) for url in urls] for _run in range(RUNS)]
    finally:
        os.killpg(peer.pid, 9)
    ours, theirs = map(statistics.median, zip(*rates, strict=True))
    show("reads of one experiment a second, with a key", f"{ours:,.0f}", "at least 5,000")
    show("  MLflow's reads of one run, with no key", f"{theirs:,.0f}")
    show("  Luthier / MLflow", f"{ours / theirs:.1f}", "at least 10")


def lists(cluster: Cluster, _: argparse.Namespace) -> None:
    api = cluster.api
    model = api.cli("submit", EXAMPLE, *SHORT_RUN, "--wait")[0]["id"]
    cluster.sql(
        """WITH made AS (
            INSERT INTO experiments.experiments
                (id, project, name, tags, model, search, status, loss, validation_loss, summary)
            SELECT 'exp_' || md5(n::text), project, 'run ' || md5('n' || n), ARRAY['tag' || mod(n, 1000)], model,
                concat_ws(E'\\n', 'exp_' || md5(n::text), 'run ' || md5('n' || n), lower(model), 'tag' || mod(n, 1000)),
                (ARRAY['succeeded', 'failed', 'cancelled'])[1 + mod(n, 3)], random(), random(), summary
            FROM experiments.experiments, generate_series(1, 100000) AS n WHERE id = %s RETURNING number)
        INSERT INTO experiments.recipes SELECT number, submitted, resolved
            FROM made, (SELECT * FROM experiments.recipes LIMIT 1) AS one""",
        model,
    )
    cluster.sql("ANALYZE")
    deep = api.get("experiments", sort="name", order="desc", limit=1000)["next"]
    queries: dict[str, driver.Json] = {
        "the newest": {},
        "by name, a later page": {"sort": "name", "cursor": deep},
        "by validation loss, lowest first": {"sort": "validation_loss"},
        "by validation loss, highest first": {"sort": "validation_loss", "order": "desc"},
        "one status and one tag": {"status": "failed", "tag": "tag7"},
        "a search that finds nothing": {"search": "nowhere"},
        "a search that finds nothing, by name": {"search": "nowhere", "sort": "name"},
    }
    for what, query in queries.items():
        time_taken = milliseconds(lambda query=query: api.get("experiments", **query))  # type: ignore[misc]
        show(f"50 of 100,000 experiments: {what}", f"{time_taken:.0f} ms", "under 100 ms")


def chart(cluster: Cluster, _: argparse.Namespace) -> None:
    api, run, steps = cluster.api, cluster.folder / "long", 1_000_000
    driver.results("train", EXAMPLE, *SHORT_RUN, "--output", run)
    started, step = driver.events(run, "started")[0], driver.events(run, "step")[0]
    losses = (1 / math.log(n + 1) + (9 if n == 654_321 else math.sin(n) / 50) for n in range(1, steps + 1))
    driver.write_lines(
        run / "events.jsonl", [started, *({**step, "step": n + 1, "loss": loss} for n, loss in enumerate(losses))]
    )
    began = time.perf_counter()
    path = f"experiments/{api.cli('experiments', 'upload', run)[0]['id']}/metrics"
    show("uploading a run of a million steps", f"{time.perf_counter() - began:.0f} s")
    loss = api.get(path, names="loss")["items"][0]
    if loss["count"] != steps or 654_321 not in loss["steps"]:
        sys.exit("the chart lost points, or the spike")
    queries: dict[str, driver.Json] = {
        "one metric": {"names": "loss"},
        "all four metrics": {},
        "one metric at 10,000 points": {"names": "loss", "points": 10_000},
        "one metric, zoomed to 60,000 steps": {"names": "loss", "from": 600_000, "to": 660_000},
    }
    for what, query in queries.items():
        time_taken = milliseconds(lambda query=query: api.get(path, **query))  # type: ignore[misc]
        show(f"a chart of a million points: {what}", f"{time_taken:.0f} ms", "under 100 ms")


def files(cluster: Cluster, _: argparse.Namespace) -> None:
    source, rows = cluster.folder / "large.jsonl", EXAMPLE.with_suffix(".jsonl").read_bytes()
    with source.open("wb") as file:
        while file.tell() < 2e9:
            file.write(rows)
    began = time.perf_counter()
    dataset = cluster.api.cli("datasets", "upload", source)[0]["id"]
    uploaded = time.perf_counter()
    cluster.api.cli("datasets", "download", dataset, "--output", source.with_name("again.jsonl"))
    show(
        "2 GB with the CLI, seconds: upload and import, download",
        f"{uploaded - began:.1f}, {time.perf_counter() - uploaded:.1f}",
    )
    for service in ("gateway", "datasets"):
        show(f"  peak memory of {service}", f"{peak_mib(cluster.pid(service)):.0f} MiB", "under 150 MiB")


PARTS = {part.__name__: part for part in (start, training, reads, lists, chart, files)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench api", description=__doc__)
    default_data = driver.ROOT.parent / "shared/data/chat/oasst_first_turns.json"
    parser.add_argument("--data", type=Path, default=default_data, help="Alpaca-style JSON, for `training`")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--pairs", type=int, default=5, help="of a local and a platform run, for `training`")
    arguments = parser.parse_args()
    if "training" in arguments.only and not arguments.data.exists():
        parser.error(f"{arguments.data} does not exist; name a JSON file of instruction, input and output rows")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # The blob store is a folder, unless these name a bucket.
    store = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "LUTHIER_BLOBS"))}
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.only:
            # Started anew, so that no part inherits another's peak memory.
            with Cluster(Path(folder), env=store) as cluster:
                PARTS[name](cluster, arguments)


if __name__ == "__main__":
    main()
