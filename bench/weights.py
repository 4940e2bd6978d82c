"""Converting a checkpoint beside PyTorch, and merging beside PEFT: whole processes, in turn, on cached files."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import driver
import race

PEERS = Path(__file__).parent / "peers"
# Width, MLP width, layers and heads of Llamas with random weights.
SHAPES = {"135M": (576, 1536, 30, 9), "1.1B": (2048, 5632, 22, 32)}


def make_checkpoint(path: Path) -> None:
    import torch

    shapes = [(32000, 1024), *[(1024, 1024), (4096, 1024), (1024,), (320, 320, 3, 3)] * 76]
    torch.save({"state_dict": {f"layers.{n}.weight": torch.randn(shape) for n, shape in enumerate(shapes)}}, path)


def make_run(folder: Path, name: str) -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from random_models import conversations, make_tokenizer

    width, mlp_width, layers, heads = SHAPES[name]
    sizes = {"hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": layers}
    config = LlamaConfig(**sizes, num_attention_heads=heads, num_key_value_heads=heads // 3 if heads == 9 else 4)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder / "base")
    make_tokenizer().save_pretrained(folder / "base")
    data = {"train": driver.write_lines(folder / "rows.jsonl", conversations(2)).name, "validation": "none"}
    recipe = {"task": "chat", "model": "./base", "data": data, "training": {"steps": 1}}
    driver.results("train", driver.write_lines(folder / "recipe.json", [recipe]), "--output", folder / "run")


def apart(make: Callable[[], None]) -> None:
    """A child's peak memory counts its parent's, so this process never loads PyTorch."""
    process = multiprocessing.Process(target=make)
    process.start()
    process.join()
    if process.exitcode != 0:
        sys.exit("cannot make the input")


def timed(folder: Path, command: list[object]) -> driver.Json:
    """`command` is given a place to write to. What the run before it left to be written out is not its cost."""
    with tempfile.TemporaryDirectory(dir=folder) as output:
        os.sync()
        start = time.perf_counter()
        process = subprocess.Popen([*map(str, command), f"{output}/out"], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            sys.exit(f"{command} failed")
        return {"wall_seconds": time.perf_counter() - start, "peak_rss_mib": usage.ru_maxrss / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench weights", description=__doc__)
    parser.add_argument("--only", choices=["convert", *SHAPES])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where to write, which needs 5 GB [default: the temporary one]")
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else ["convert", *SHAPES]:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as place:
            folder = Path(place)
            if name == "convert":
                apart(partial(make_checkpoint, source := folder / "model.ckpt"))
                print(f"\n{source.stat().st_size / 1e9:.2f} GB of fp32 to fp16")
                ours, peer = driver.command("convert", "--dtype=fp16", source), ("PyTorch", "convert_torch.py", source)
            else:
                apart(partial(make_run, folder, name))
                print(f"\nMerging rank 16 into {name} parameters, bf16 in and out")
                ours = driver.command("export", folder / "run", "--format=merged", "--dtype=bf16", "--output")
                peer = ("PEFT", "merge_peft.py", folder / "run/model")
            theirs = [sys.executable, PEERS / peer[1], peer[2]]
            timed(folder, theirs)  # Python compiles its imports once
            race.race(None, arguments.runs, partial(timed, folder, [*ours]), peer[0], partial(timed, folder, theirs))


if __name__ == "__main__":
    main()
