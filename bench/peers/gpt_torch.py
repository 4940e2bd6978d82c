"""Character-level GPT pre-training in PyTorch, with Transformers' GPT-2: the peer for `scripts/bench pretrain`."""

import argparse
import math
from pathlib import Path

import torch
import yaml  # type: ignore[import-untyped]
from transformers import GPT2Config, GPT2LMHeadModel

from allocator import keep_freed_pages
from timing import DTYPE, Clock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path, help="for its model, training and evaluation")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tuned", action="store_true", help="torch.compile, the allocator, and any bf16")
    parser.add_argument("--eager", action="store_true", help="with --tuned, leave out the compiler")
    parser.add_argument("--attention", default="sdpa")
    arguments = parser.parse_args()
    if arguments.tuned:
        keep_freed_pages()
    recipe, text = yaml.safe_load(arguments.recipe.read_text()), arguments.text.read_text(encoding="utf-8")
    shape, training, context = recipe["model"], recipe["training"], recipe["model"]["context"]
    index = {character: number for number, character in enumerate(sorted(set(text)))}
    corpus = torch.tensor([index[character] for character in text])
    share = recipe["data"]["validation"] if "evaluation" in recipe else 0
    train, held = corpus.tensor_split([int(len(corpus) * (1 - share))])

    torch.manual_seed(training["seed"])
    sizes = {"n_positions": context, "n_layer": shape["layers"], "n_head": shape["heads"], "n_embd": shape["width"]}
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], float(shape["dropout"]))
    others = {"activation_function": "gelu", "use_cache": False, "bos_token_id": None, "eos_token_id": None}
    config = GPT2Config(vocab_size=len(index), attn_implementation=arguments.attention, **sizes, **dropout, **others)
    model = GPT2LMHeadModel(config)
    for name, weight in model.named_parameters():
        weight.requires_grad_(shape["bias"] or not name.endswith("bias"))
    groups = [
        {"params": [w for w in model.parameters() if w.ndim == n], "weight_decay": training["weight_decay"] * (n - 1)}
        for n in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, betas=tuple(training["betas"]), fused=True)
    forward = torch.compile(model) if arguments.tuned and not arguments.eager else model

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=arguments.tuned and torch.bfloat16 == DTYPE):
            logits = forward(input_ids=rows[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].flatten())

    def draw(side: torch.Tensor, count: int) -> torch.Tensor:
        return side.unfold(0, context + 1, 1)[torch.randint(len(side) - context, (count,))]

    @torch.no_grad()
    def score(rows: torch.Tensor) -> float:
        model.eval()
        return sum(loss_of(some).item() * len(some) for some in rows.split(training["batch_size"])) / len(rows)

    steps, size, clock, losses = training["steps"], training["batch_size"], Clock(), []
    peak, end = float(training["learning_rate"]), float(training.get("min_learning_rate", 0))
    warmup = training.get("warmup_steps", 0)
    for done in range(steps):
        falling = end + (peak - end) * (1 + math.cos(math.pi * (done - warmup) / (steps - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = peak * done / warmup if done < warmup else falling
        model.train()
        for rows in draw(train, size).split(training.get("micro_batch_size", size)):
            loss = loss_of(rows)
            (loss * len(rows) / size).backward()
            clock.count({"input_ids": rows[:, 1:]})
            losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), training["gradient_clip"])
        optimizer.step()
        optimizer.zero_grad()
        clock.on_step_end()
        if share and (done + 1) % recipe["evaluation"]["every"] == 0:
            print([score(draw(side, recipe["evaluation"]["batches"] * size)) for side in (train, held)])
    whole = {"validation_loss": score(held.unfold(0, context + 1, context))} if share else {}
    clock.report(sum(losses) / len(losses), **whole)


if __name__ == "__main__":
    main()
