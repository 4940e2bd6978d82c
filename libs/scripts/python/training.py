import functools
import json
import math
from typing import Any

import numpy as np
import torch

from .experiment import (
    EVALUATION,
    FILES,
    SETTINGS,
    TRAINING,
    Json,
    accelerator,
    in_passes,
    mix,
    scorers,
    train_rows,
    validation_rows,
)
from .model import base, model, tokenizer
from .next_token import loss_of, measure


# %% Batches
@functools.lru_cache(1)
def order_of(epoch: int) -> np.ndarray:
    rows = np.arange(len(train_rows))
    return mix(mix(TRAINING["seed"], mix(*b"order")), epoch, rows).argsort() if TRAINING["shuffle"] else rows


def row_in(epoch: int, number: int) -> Json:
    row = train_rows[number]
    if epoch > 0 and row.get("goes_on"):
        # Each later epoch cuts a long text at other places.
        own, following = (train_rows[at]["sequences"][0]["input_ids"] for at in (number, number + 1))
        shift = int(mix(TRAINING["seed"], mix(*b"shift"), epoch)[0]) % SETTINGS["window_shift"]
        ids = (own + following[1:])[shift:][: len(own)]
        row = {"sequences": [{"input_ids": ids, "labels": [-100, *ids[1:]]}]}
    return thinned(row) if SETTINGS["token_mask"] else row


def thinned(part: Json) -> Json:
    """Without some of its tokens. The first and the last always stay."""
    if "sequences" in part:
        return part | {"sequences": [thinned(sequence) for sequence in part["sequences"]]}
    draws = torch.rand(len(part["input_ids"]) + len(part.get("labels", [])))

    def kept(ids: list[int]) -> list[int]:
        return [token for at, token in enumerate(ids) if at in (0, len(ids) - 1) or draws[at] >= SETTINGS["token_mask"]]

    return part | {key: kept(part[key]) for key in ("input_ids", "labels") if key in part}


def batch_of(done: int) -> list[Json]:
    size = TRAINING["batch_size"]
    per_epoch = max(len(train_rows) // size, 1) if TRAINING["drop_last"] else math.ceil(len(train_rows) / size)
    epoch, place = divmod(done, per_epoch)
    return [row_in(epoch, number) for number in order_of(epoch)[place * size :][:size]]


# %% Optimiser and schedule
def make_optimizer() -> Any:
    groups: dict[tuple[float, bool], list[torch.Tensor]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            rates = [rate for part, rate in TRAINING["learning_rates"].items() if part in name]
            groups.setdefault(([TRAINING["learning_rate"], *rates][-1], weight.ndim > 1), []).append(weight)
    kind, betas, momentum, epsilon = (TRAINING[key] for key in ("optimizer", "betas", "momentum", "epsilon"))
    make, options = {
        "adam": (torch.optim.Adam, {"betas": betas, "eps": epsilon}),
        "sgd": (torch.optim.SGD, {"momentum": momentum, "nesterov": bool(momentum)}),
        "rmsprop": (torch.optim.RMSprop, {"alpha": 0.9, "momentum": momentum, "eps": epsilon}),
        "adadelta": (torch.optim.Adadelta, {"eps": epsilon}),
        "adagrad": (torch.optim.Adagrad, {"eps": epsilon}),
        "adafactor": (torch.optim.Adafactor, {"eps": (epsilon, 1e-3)}),
    }.get(kind, (torch.optim.AdamW, {"betas": betas, "eps": epsilon}))
    if kind == "adamw_8bit":
        from bitsandbytes.optim import AdamW8bit

        make = AdamW8bit
    # Biases and norms have no weight decay.
    settings = [
        {"params": weights, "peak": peak, "weight_decay": TRAINING["weight_decay"] * is_matrix}
        for (peak, is_matrix), weights in groups.items()
    ]
    return make(settings, lr=TRAINING["learning_rate"], **options)


def share_of_peak(done: int) -> float:
    warmup, end = TRAINING["warmup_steps"], TRAINING["min_learning_rate"] / TRAINING["learning_rate"]
    if done < warmup:
        return done / warmup
    passed = (done - warmup) / max((TRAINING["decay_steps"] or TRAINING["steps"]) - warmup, 1e-9)
    if TRAINING["schedule"] == "constant":
        share = 1.0
    elif passed >= 1:
        share = 0.0
    elif TRAINING["schedule"] in ("linear", "polynomial"):
        share = (1 - passed) ** (TRAINING["power"] or 1)
    else:
        share = (1 + math.cos(math.pi * (passed * (TRAINING["cycles"] or 1) % 1))) / 2
    return max(end + (1 - end) * share, TRAINING["learning_rate_floor"])


# %% Training
def train_step(done: int) -> float:
    model.train()
    batch = batch_of(done)
    measured: list[torch.Tensor] = []
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * share_of_peak(done)
    for some in in_passes(batch):
        # The other passes' rows stand as zeros, so that each row has its share of the whole batch's loss.
        own, before = measure(some), sum(len(outputs) for outputs in measured)
        accelerator.backward(
            loss_of(torch.nn.functional.pad(own, (0, 0, before, len(batch) - before - len(some))), batch)
        )
        measured.append(own.detach())
    if TRAINING["gradient_clip"]:
        accelerator.clip_grad_norm_(model.parameters(), TRAINING["gradient_clip"])
    optimizer.step()
    optimizer.zero_grad()
    return loss_of(torch.cat(measured), batch).item()


@torch.no_grad()
def evaluate(rows: list[Json]) -> Json:
    model.eval()
    outputs = torch.cat([measure(some) for some in in_passes(rows)])
    scores = {"loss": loss_of(outputs, rows)}
    for scorer in scorers:
        scores |= scorer(outputs, rows)
    return {name: float(score) for name, score in scores.items() if name in EVALUATION["metrics"]}


def train() -> list[float]:
    losses, best, best_weights, disappointments = [], math.inf, {}, 0
    some_rows = validation_rows[: EVALUATION["batches"] and EVALUATION["batches"] * TRAINING["batch_size"]]
    if EVALUATION["before_training"]:
        print("validation at step 0:", evaluate(some_rows))
    for step in range(1, TRAINING["steps"] + 1):
        losses.append(train_step(step - 1))
        if step % (TRAINING["log_every"] or 1) == 0:
            print(f"step {step}: loss {losses[-1]:.4f}")
        if validation_rows and (step % EVALUATION["every"] == 0 or step == TRAINING["steps"]):
            scores = evaluate(some_rows)
            print(f"validation at step {step}:", scores)
            cost = scores.get(EVALUATION["best_by"], math.nan) * (1 if EVALUATION["lower_is_better"] else -1)
            disappointments = 0 if cost < best else disappointments + (cost >= best)
            if cost < best and TRAINING["keep"] == "best":
                best_weights = {name: w.detach().clone() for name, w in model.named_parameters() if w.requires_grad}
            best = min(best, cost)
            if disappointments == TRAINING["patience"]:
                break
    model.load_state_dict(best_weights, strict=False)
    return losses


optimizer = accelerator.prepare(make_optimizer())
results = {"losses": train(), "validation": evaluate(validation_rows) if validation_rows else None}
print("validation:", results["validation"])

# %% Saving
output, trained = FILES.parent / SETTINGS["output"], accelerator.unwrap_model(model)
base.config.pad_token_id = tokenizer.pad_token_id
(trained.merge_and_unload() if SETTINGS["lora"] else trained).save_pretrained(output)
tokenizer.save_pretrained(output)
(output / "results.json").write_text(json.dumps(results))
