"""Preference and classification training beside TRL and Transformers, and the memory of quantised weights."""

import argparse
import csv
import json
import random
import tempfile
from pathlib import Path

import torch
from transformers.utils import logging

import driver
import race
from random_models import make_model

RECIPE = Path(__file__).with_name("sft.yaml")
# Mistral 7B's proportions, in which the embedding and the head are 4% of the weights, at an eighth of its size.
PROPORTIONED = {"hidden_size": 1536, "intermediate_size": 5376, "num_hidden_layers": 32, "vocab_size": 12000}
PROPORTIONED |= {"num_attention_heads": 12, "num_key_value_heads": 3}


def train(task: str, rows: list[driver.Json], batch_size: int, arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = random.Random(0).sample(rows, arguments.steps * batch_size)
        data = driver.write_lines(Path(folder) / "rows.jsonl", rows)
        settings = {"task": task, "model": arguments.model, "data.train": data, "data.limit": len(rows)}
        settings |= {"training.batch_size": batch_size, "training.shuffle": False, "training.learning_rate": 5e-5}
        settings |= {"training.schedule": "linear", "training.warmup_steps": 0}
        options = [data, f"--model={arguments.model}", f"--batch-size={batch_size}", *arguments.peer_option]
        name, script = ("TRL", "dpo_trl.py") if task == "preference" else ("Transformers", "classify_transformers.py")
        print(task)
        race.race(
            arguments.model,
            arguments.runs,
            lambda: race.time_luthier(RECIPE, settings),
            name,
            lambda: race.time_peer(script, *options),
        )


def held_mib(base: Path, adapter: Path) -> float:
    """What an engine holds once it has loaded a model in bf16, apart from its code."""
    with driver.session(base, adapter, precision="bf16") as engine:
        status = Path(f"/proc/{engine.process.pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1024


def memory(folder: Path) -> None:
    def measure(base: Path, kind: str) -> float:
        rows = driver.write_lines(folder / "rows.jsonl", [{"prompt": "yes", "answer": "no"}])
        settings = {"model": base, "data.train": rows, "quantization": kind, "lora.rank": 1}
        driver.results("train", RECIPE, "-o", run := folder / f"{base.name}-{kind}", *driver.assignments(settings))
        return held_mib(base, run / "model")

    logging.disable_progress_bar()
    torch.set_default_dtype(torch.bfloat16)
    empty, large = (
        measure(make_model(folder / "tiny"), "none"),
        make_model(folder / "large", "mistral", None, **PROPORTIONED),
    )
    sizes = {kind: measure(large, kind) - empty for kind in ("none", "int8", "nf4")}
    print(
        f"memory of a model of {sum(file.stat().st_size for file in large.glob('*.safetensors')) / 2e9:.2f}B parameters"
    )
    for kind, mib in sizes.items():
        print(f"  {kind.replace('none', 'bf16'):6}{mib:8,.0f} MiB{mib / sizes['none']:8.3f}")


def main() -> None:
    parts = ["preference", "classification", "memory"]
    parser = argparse.ArgumentParser(prog="scripts/bench tasks", description=__doc__)
    parser.add_argument("--data", type=Path, default=driver.ROOT.parent / "shared/data", help="the folder of real data")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=9, help="the first 3 are not timed")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer-option", action="append", default=[], help="as in --peer-option=--eager")
    arguments = parser.parse_args()
    if not arguments.data.is_dir() or arguments.steps < 4 or arguments.runs < 1:
        parser.error("a folder of data, at least 4 steps and 1 run are needed")
    if "preference" in arguments.only:
        rows = json.loads((arguments.data / "preference/polite_preferences.json").read_text())
        prompts = [f"{row['instruction']}\n{row['input']}".strip() for row in rows]
        pairs = zip(prompts, rows, strict=True)
        train(
            "preference",
            [{"prompt": p, "chosen": r["chosen"], "rejected": r["rejected"]} for p, r in pairs],
            8,
            arguments,
        )
    if "classification" in arguments.only:
        with (arguments.data / "classification/banking77_train.csv").open(newline="") as file:
            train("classification", list(csv.DictReader(file)), 32, arguments)
    if "memory" in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            memory(Path(folder))


if __name__ == "__main__":
    main()
