"""LoRA fine-tuning: Luthier and tuned TRL in turn, on the same rows. Each figure is the median of the runs."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import driver

BATCH_SIZE = 8
FIGURES = {
    "tokens_per_second": "real tokens a second",
    "wall_seconds": "whole process, seconds",
    "peak_rss_mib": "peak memory, MiB",
}


def time_luthier(arguments: argparse.Namespace) -> driver.Json:
    settings = {
        "model": arguments.model,
        "data.train": arguments.data.resolve(),
        "data.limit": arguments.steps * BATCH_SIZE,
        "data.max_length": arguments.max_length,
    }
    with tempfile.TemporaryDirectory() as folder:
        command = driver.command("train", Path(__file__).with_name("sft.yaml"), "--output", folder, "--json")
        start, first_step, own_mib, log = time.perf_counter(), None, 0, ""
        with subprocess.Popen(
            command + driver.assignments(settings), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process:
            assert process.stdout and process.stderr
            for line in process.stderr:
                log += line
                if line.startswith("training "):
                    first_step = time.perf_counter() - start
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    own_mib = int(status.split("VmHWM:")[1].split()[0]) // 1024
            output = process.stdout.read()
        if process.returncode != 0:
            sys.exit(log)
        summary = {**json.loads(output), "wall_seconds": time.perf_counter() - start, "first_step": first_step}
    # The summary has the engine's memory; the command that supervises it counts too.
    return {**summary, "peak_rss_mib": summary["peak_rss_mib"] + own_mib, "mean_loss": summary["train_loss"]}


def time_peer(arguments: argparse.Namespace) -> driver.Json:
    script = Path(__file__).parent / "peers/sft_trl.py"
    options = ["--model", arguments.model, "--steps", str(arguments.steps), "--max-length", str(arguments.max_length)]
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, script, arguments.data, "--tuned", *options, *(["--eager"] if arguments.eager else [])],
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        sys.exit(done.stderr)
    return {**json.loads(done.stdout.splitlines()[-1]), "wall_seconds": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench sft", description=__doc__)
    default_data = driver.ROOT.parent / "shared/data/chat/oasst_first_turns.json"
    parser.add_argument("data", nargs="?", type=Path, default=default_data, help="Alpaca-style JSON")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=13, help="of 8 rows each; the first 3 are not timed")
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--eager", action="store_true", help="run the peer without torch.compile")
    arguments = parser.parse_args()
    if not arguments.data.exists():
        parser.error(f"{arguments.data} does not exist; name a JSON file of instruction, input and output rows")
    if arguments.steps < 4 or arguments.runs < 1:
        parser.error("at least 4 steps and 1 run are needed")

    # The peer's settings are tuned for a CPU; scripts/gpu-check compares on a GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    driver.results("chat", arguments.model, "--prompt=Hi", "--max-new-tokens=1")  # so that no run times a download
    runs: dict[str, list[driver.Json]] = {"Luthier": [], "TRL": []}
    for _ in range(arguments.runs):
        for name, contender in [("Luthier", time_luthier), ("TRL", time_peer)]:
            runs[name].append(contender(arguments))
            print(f"{name}: {runs[name][-1]['tokens_per_second']:.0f} tokens a second", file=sys.stderr)

    def median(name: str, key: str) -> float:
        return statistics.median(run[key] for run in runs[name])

    print(f"{'':26}{'Luthier':>10}{'tuned TRL':>12}{'Luthier / TRL':>16}")
    for key, label in FIGURES.items():
        ours, theirs = median("Luthier", key), median("TRL", key)
        print(f"{label:26}{ours:10.1f}{theirs:12.1f}{ours / theirs:16.2f}")
    print(f"{'tokens':26}{median('Luthier', 'tokens'):10.0f}{median('TRL', 'tokens'):12.0f}")
    print(f"{'mean loss':26}{median('Luthier', 'mean_loss'):10.3f}{median('TRL', 'mean_loss'):12.3f}")
    print(f"{'first step begun, seconds':26}{median('Luthier', 'first_step'):10.2f}")


if __name__ == "__main__":
    main()
