"""Luthier and a peer in turn, on the same rows. Each figure is the median of the runs."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import driver

# Each is printed if both sides have it, with its decimal places.
FIGURES = {
    "tokens_per_second": ("real tokens a second", 1),
    "answers_per_second": ("sentences a second", 1),
    "wall_seconds": ("whole process, seconds", 2),
    "peak_rss_mib": ("peak memory, MiB", 0),
    "tokens": ("tokens", 0),
    "mean_loss": ("mean loss", 3),
    "validation_loss": ("validation loss", 3),
    "bleu": ("BLEU", 2),
}


def time_luthier(recipe: Path, settings: Mapping[str, object]) -> driver.Json:
    with tempfile.TemporaryDirectory() as folder:
        command = driver.command("train", recipe, "--output", folder, "--json", *driver.assignments(settings))
        start, first_step, own_mib, log = time.perf_counter(), None, 0, ""
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            assert process.stdout and process.stderr
            for line in process.stderr:
                log += line
                if line.startswith("training ") and first_step is None:
                    first_step = time.perf_counter() - start
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    own_mib = int(status.split("VmHWM:")[1].split()[0]) // 1024
            output = process.stdout.read()
        if process.returncode != 0:
            sys.exit(log)
        summary = {**json.loads(output), "wall_seconds": time.perf_counter() - start, "first_step": first_step}
    # A peer scores the reference within its steps, so that pass counts here too.
    reference = sum(float(seconds) for seconds in re.findall(r"scored \d+ pairs in ([\d.]+) seconds", log))
    summary["tokens_per_second"] = 1 / (1 / summary["tokens_per_second"] + reference / summary["tokens"])
    summary["validation_loss"] = (summary["validation"] or {}).get("loss")
    # The summary has the engine's memory; the command that supervises it counts too.
    return {**summary, "peak_rss_mib": summary["peak_rss_mib"] + own_mib, "mean_loss": summary["train_loss"]}


def time_peer(script: str, *options: object) -> driver.Json:
    start, path = time.perf_counter(), Path(__file__).parent / "peers" / script
    done = subprocess.run([sys.executable, path, *map(str, options)], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return {**json.loads(done.stdout.splitlines()[-1]), "wall_seconds": time.perf_counter() - start}


def race(
    model: str | None, count: int, ours: Callable[[], driver.Json], name: str, theirs: Callable[[], driver.Json]
) -> None:
    # The peers' settings are tuned for a CPU; scripts/gpu-check compares on a GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if model:
        driver.results("chat", model, "--prompt=Hi", "--max-new-tokens=1")  # so that no run times a download
    runs: dict[str, list[driver.Json]] = {"Luthier": [], name: []}
    for _ in range(count):
        for side, contender in [("Luthier", ours), (name, theirs)]:
            runs[side].append(contender())
            print(
                side, {key: round(value, 3) for key in FIGURES if (value := runs[side][-1].get(key))}, file=sys.stderr
            )

    def median(side: str, key: str) -> float:
        return statistics.median(run[key] for run in runs[side])

    print(f"{'':26}{'Luthier':>10}{name:>14}{'ratio':>8}")
    for key, (label, places) in FIGURES.items():
        if all(side[0].get(key) for side in runs.values()):
            own, other = median("Luthier", key), median(name, key)
            print(f"{label:26}{own:10.{places}f}{other:14.{places}f}{own / other:8.2f}", flush=True)
    if "first_step" in runs["Luthier"][0]:
        print(f"{'first step begun, seconds':26}{median('Luthier', 'first_step'):10.2f}", flush=True)
