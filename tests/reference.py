"""What Transformers computes, and what a run saved."""

import json

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import driver


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def logits(model, sequences):
    return torch.cat([model(torch.tensor([ids])).logits[0] for ids in sequences])


def loss(model, rows):
    """The mean over all labelled tokens, with each row run alone."""
    count = sum(label != -100 for row in rows for label in row["labels"])
    return sum(
        model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]]), num_items_in_batch=count).loss
        for row in rows
    )


def assert_close(found, expected, tolerance=1e-4, name=""):
    """Within a share of the largest expected value."""
    error, size = (found - expected).abs().max().item(), expected.abs().max().item()
    assert found.shape == expected.shape and error <= tolerance * size + 1e-7, f"{name}: off by {error} of {size}"


def checkpoint(run, step, file="weights"):
    return load_file(run / f"checkpoints/step-{step:06}/{file}.safetensors")


def summary(run):
    return json.loads((run / "summary.json").read_text())


def losses(run):
    return [event["loss"] for event in driver.events(run, "step")]


def weight_bytes(run):
    [path] = (run / "model").glob("*.safetensors")
    return path.read_bytes()


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
