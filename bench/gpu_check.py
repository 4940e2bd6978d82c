"""Checks CUDA against CPU results, then times LoRA on a random-weight Llama beside Transformers with PEFT."""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.utils import logging

import driver
from random_models import ARCHITECTURES, TINY, conversations, make_model, make_tokenizer, sentence
from random_translators import make_translator, translations

# Llama 3.2 1B's shape: 1.24 billion parameters.
LARGE = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
TRANSLATORS = ["t5", "flan", "bart", "marian", "m2m_100"]
# The largest error allowed against the CPU in fp32, as a share of the largest value.
TOLERANCES = {"fp32": 2e-3, "bf16": 6e-2, "fp16": 2e-2}


@dataclass
class Target:
    device: str
    precision: str
    env: dict[str, str] = field(default_factory=dict)


def write_recipe(folder: Path, model: Path, rows: list[driver.Json], **sections: object) -> Path:
    data = {"train": str(driver.write_lines(folder / "rows.jsonl", rows)), "validation": "none"}
    path = folder / "recipe.json"
    path.write_text(json.dumps({"task": "chat", "model": str(model), "data": data, **sections}))
    return path


def outcomes(folder: Path, model: Path, target: Target) -> Iterator[tuple[str, torch.Tensor]]:
    """What one device computes, as named tensors."""
    is_translator, languages = model.name in TRANSLATORS, {"source_language": "en", "target_language": "de"}
    sequences = [[5 + place % 40 for place in range(length)] for length in (145, 1, 30)]
    sources = [sequences[2], sequences[0], [9]] if is_translator else []
    with driver.session(
        model, None, target.precision, target.device, target.env, languages if sources else None
    ) as engine:
        yield "logits", engine.logits(sequences, sources=sources)
        yield "cached logits", engine.logits([sequences[0][:100], sequences[2], [7], [8], [9]], True, sources[:1])

    recipe = write_recipe(folder, model, conversations(40), training={"steps": 6, "learning_rate": 2e-3})
    common = {"resources.device": target.device, "training.precision": target.precision, "data.validation": 0.2}
    variants: dict[str, driver.Json] = {
        "LoRA": {"lora.dropout": 0.1, "training.micro_batch_size": 3},
        "full": {"lora": "none", "training.recompute": True},
    }
    if is_translator:
        common |= {"task": "seq2seq", "data.train": driver.write_lines(folder / "pairs.jsonl", translations(40))}
        common |= {f"data.{key}": code for key, code in languages.items()} | {"evaluation.beams": 2}
    if model.name == "gpt2":
        (text := folder / "text.txt").write_text(sentence(random.Random(0), 900, 900))
        shape = {"layers": 2, "heads": 2, "width": 64, "context": 32, "dropout": 0.1}
        variants["new"] = {"task": "text", "model": shape, "data.train": text}
    if model.name == "llama":
        rows = [chat["messages"] for chat in conversations(40)]
        rows = [
            {"ask": chat[0]["content"], "good": chat[1]["content"], "bad": "no", "turns": len(chat)} for chat in rows
        ]
        table = {"data.train": driver.write_lines(folder / "table.jsonl", rows)}
        pairs = {"task": "preference", "data.columns": {"prompt": "ask", "chosen": "good", "rejected": "bad"}}
        labels = {"task": "classification", "data.columns": {"text": "ask", "label": "turns"}}
        variants["QDoRA"] = {"quantization": "nf4", "lora.dora": True, "training.optimizer": "adamw_8bit"}
        variants["KTO"] = table | pairs | {"training.loss": "kto_pair", "training.micro_batch_size": 3}
        variants["labels"] = table | labels | {"quantization": "int8", "augmentation.neftune": 5}
    for name, settings in variants.items():
        with tempfile.TemporaryDirectory() as run:
            options = driver.assignments({**common, **settings, "evaluation.max_new_tokens": 8, "evaluation.every": 6})
            command = ["train", recipe, "--output", run, *options, "--set=training.checkpoint_every=5"]
            driver.results(*command, env=target.env)
            # The last step is taken again, from a checkpoint.
            for folder_name in ("model", "checkpoints/step-000006"):
                shutil.rmtree(Path(run, folder_name))
            [summary] = driver.results(*command, env=target.env)
            steps = driver.events(Path(run), "step")
            if target.device == "cuda" and not (
                summary["peak_gpu_mib"] and summary["emissions"]["parts"]["gpu"]["kwh"]
            ):
                raise RuntimeError(f"the GPU's memory or energy is missing from {summary}")
            yield f"{name} losses", torch.tensor([*(step["loss"] for step in steps), summary["validation"]["loss"]])
            yield f"{name} gradient norms", torch.tensor([step["gradient_norm"] for step in steps])


def compare(folder: Path, architectures: list[str], targets: list[Target]) -> bool:
    passed = True
    for architecture in architectures:
        model = (make_translator if architecture in TRANSLATORS else make_model)(folder / architecture, architecture)
        expected = dict(outcomes(folder, model, Target("cpu", "fp32")))
        for target in targets:
            label = f"{architecture:12}{target.precision:5}"
            try:
                for name, found in outcomes(folder, model, target):
                    error = ((found - expected[name]).abs().max() / expected[name].abs().max()).item()
                    is_close = error <= TOLERANCES[target.precision]
                    print(f"{'ok  ' if is_close else 'FAIL'} {label}{name:24}error {error:.1e}", flush=True)
                    passed &= is_close
            except RuntimeError as failure:
                print(f"FAIL {label}{failure}", flush=True)
                passed = False
    return passed


def time_lora(folder: Path, target: Target, shape: driver.Json, arguments: argparse.Namespace) -> bool:
    model, tokenizer, generator = folder / "timed", make_tokenizer(), random.Random(1)
    config = LlamaConfig(**{"vocab_size": len(tokenizer), **shape}, tie_word_embeddings=True)
    with torch.device(target.device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(model)
    torch.cuda.empty_cache()
    tokenizer.save_pretrained(model)
    # Rows of nearly one length, so that the peer loses little to padding.
    words = arguments.words
    rows = [
        {"prompt": sentence(generator, 20, 20), "answer": sentence(generator, words * 9 // 10, words)}
        for _ in range(arguments.steps * arguments.batch_size)
    ]
    training = {"epochs": 1, "batch_size": arguments.batch_size, "shuffle": False, "precision": "bf16"}
    training |= {"schedule": "constant", "warmup_steps": 0}
    recipe = write_recipe(folder, model, rows, training=training, resources={"device": target.device})
    tokens = driver.write_lines(folder / "tokens.jsonl", driver.results("data", "preview", recipe))

    def luthier() -> driver.Json:
        with tempfile.TemporaryDirectory() as run:
            return driver.results("train", recipe, "--output", run, env=target.env)[0]

    def peer(*options: str) -> driver.Json:
        script = Path(__file__).parent / "peers/lora_gpu.py"
        sizes = [f"--batch-size={arguments.batch_size}", f"--device={target.device}"]
        output = subprocess.check_output([sys.executable, script, model, tokens, *sizes, *options], text=True)
        return json.loads(output.splitlines()[-1])

    runs = [[luthier(), peer(), peer("--bf16-adapter")] for _ in range(arguments.runs)]
    speeds = [statistics.median(run["tokens_per_second"] for run in column) for column in zip(*runs, strict=True)]
    for name, speed in zip(["Luthier", "PEFT, fp32 adapter", "PEFT, bf16 adapter"], speeds, strict=True):
        print(f"{name:20}{speed:10.0f} tokens a second")
    print(f"Luthier / the faster peer: {speeds[0] / max(speeds[1:]):.2f}")
    ours, theirs = runs[0][:2]
    print("Luthier:", {key: ours.get(key) for key in ("seconds", "peak_gpu_mib", "emissions")})
    is_same = ours["tokens"] == theirs["tokens"] and abs(ours["first_loss"] / theirs["first_loss"] - 1) < 0.01
    print(f"{'ok  ' if is_same else 'FAIL'} the same tokens and first loss: {ours['first_loss']:.4f}, {theirs}")
    return is_same


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    names = [*ARCHITECTURES, *TRANSLATORS]
    parser.add_argument("--only", choices=["compare", "time"])
    parser.add_argument("--architectures", nargs="+", choices=names, default=names)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--words", type=int, default=480, help="in an answer; each is about one token")
    parser.add_argument("--steps", type=int, default=13)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--rehearse", action="store_true", help="with no GPU: the plain ops on the CPU, a tiny model")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --rehearse runs the same checks on the CPU")
    logging.disable_progress_bar()
    os.environ |= {"LUTHIER_LIBTORCH": str(Path(torch.__file__).parent), "HF_HUB_OFFLINE": "1"}
    device, env, shape = ("cpu", {"LUTHIER_KERNELS": "plain"}, TINY) if arguments.rehearse else ("cuda", {}, LARGE)
    print(f"torch {torch.__version__} on {'the CPU' if arguments.rehearse else torch.cuda.get_device_name()}")

    passed = True
    with tempfile.TemporaryDirectory() as folder:
        targets = [Target(device, precision, env) for precision in TOLERANCES]
        if arguments.only != "time":
            passed &= compare(Path(folder), arguments.architectures, targets)
        if arguments.only != "compare":
            passed &= time_lora(Path(folder), Target(device, "bf16", env), shape, arguments)
    sys.exit(0 if passed else "some checks failed")


if __name__ == "__main__":
    main()
