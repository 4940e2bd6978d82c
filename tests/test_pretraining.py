"""New models, their vocabularies, and nanoGPT's files."""

import json
import math
import pickle
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, pipeline

import driver
import reference
from random_models import conversations, sentence

SHAPE = {"layers": 2, "heads": 2, "width": 32, "context": 16}
TEXT = "".join(sentence(random.Random(line), 2, 9) + ".\n" for line in range(150))


@pytest.fixture
def new(project):
    """Gives the settings for a new model."""
    (project.folder / "text.txt").write_text(TEXT)
    data = {"data.train": project.folder / "text.txt", "data.validation": 0.1}
    return lambda **model: {"task": "text", "model": SHAPE | model, **data}


def write_nanogpt(folder, protocol=4, text=TEXT):
    """As nanoGPT's prepare.py does."""
    characters = sorted(set(text))
    ids = {character: number for number, character in enumerate(characters)}
    meta = {"vocab_size": len(characters), "itos": dict(enumerate(characters)), "stoi": ids}
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta, protocol))
    for name, part in [("train", text[:-500]), ("val", text[-500:])]:
        np.array([ids[character] for character in part], np.uint16).tofile(folder / f"{name}.bin")
    return {"data.train": folder / "train.bin", "data.validation": folder / "val.bin"}


@pytest.mark.parametrize(
    "model",
    [
        {"bias": False},
        {"tokenizer": "bpe", "vocabulary": 300, "dropout": 0.1},
        {"architecture": "llama", "tokenizer": "bpe"},
        {"architecture": "llama", "bias": True, "dropout": 0.1},
        {"tokenizer": "distilbert/distilgpt2"},
    ],
    ids=lambda model: "-".join(map(str, model.values())),
)
def test_the_export_has_the_trained_model_and_its_vocabulary(project, new, model):
    settings = new(**model) | {"training.steps": 20}
    run, rows = project.train(settings), project.tokens(settings)
    export, summary = project.export(run, "merged"), reference.summary(run)
    loaded, tokenizer = reference.load(export), AutoTokenizer.from_pretrained(export)
    ids = rows[0]["input_ids"][:1] + [token for row in rows for token in row["input_ids"][1:]]
    assert ids == [*tokenizer(TEXT)["input_ids"], tokenizer.eos_token_id] and tokenizer.decode(ids[:-1]) == TEXT
    assert summary["first_loss"] == pytest.approx(math.log(len(tokenizer)), rel=0.03) != summary["train_loss"]
    assert len(tokenizer) == loaded.config.vocab_size == model.get("vocabulary", len(tokenizer))

    # Each row fills the context, and every token of the validation text is scored once.
    assert driver.events(run, "step")[0]["tokens"] == 4 * 16
    held = [row["input_ids"] for row in rows if row["split"] == "validation"]
    targets = torch.tensor([token for ids in held for token in ids[1:]])
    loss = torch.nn.functional.cross_entropy(reference.logits(loaded, [ids[:-1] for ids in held]), targets)
    assert summary["validation"]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert driver.results("evaluate", run)[0]["validation"] == pytest.approx(summary["validation"])
    biases = [tensor for name, tensor in load_file(export / "model.safetensors").items() if name.endswith("bias")]
    assert any(bias.any() for bias in biases) == model.get("bias", "architecture" not in model)

    assert pipeline("text-generation", str(export), device="cpu")("the")[0]["generated_text"].startswith("the")
    prompt = tokenizer("the map", return_tensors="pt")
    expected = loaded.generate(**prompt, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :]
    [answer] = driver.results("chat", export, "--prompt=the map", "--max-new-tokens=8")
    assert answer["text"] == tokenizer.decode(expected).rstrip("\ufffd")


def test_reports_samples_and_the_schedule(project, new):
    training = {"steps": 12, "batch_size": 4, "learning_rate": 1e-2, "min_learning_rate": 1e-3, "warmup_steps": 2}
    evaluation = {"every": 6, "batches": 2, "samples": 2, "sample_prompt": "the ", "max_new_tokens": 60}
    settings = new() | {"training": training | {"decay_steps": 8, "log_every": 5}, "evaluation": evaluation}
    done, run = project.attempt(settings, env={"LUTHIER_GRID_INTENSITY": "50"}), project.folder / "run"
    steps = driver.events(run, "step")
    falling = [1e-3 + 9e-3 * (1 + math.cos(math.pi * passed / 6)) / 2 for passed in range(6)]
    assert [step["learning_rate"] for step in steps] == pytest.approx([0, 5e-3, *falling, *[1e-3] * 4])
    assert all(step["peak_memory_mib"]["cpu"] > 0 for step in steps)
    assert [line.split(":")[0] for line in done.stderr.splitlines() if " ms, " in line] == ["step 5", "step 10"]
    for event in driver.events(run, "evaluated"):
        assert event["estimated_train_loss"] == pytest.approx(event["scores"]["loss"], rel=0.1)
    samples = driver.events(run, "sample")
    assert [(sample["step"], sample["prompt"]) for sample in samples] == [(6, "the ")] * 2 + [(12, "the ")] * 2
    # They run on past the context of 16.
    assert len({sample["text"] for sample in samples}) == 4 and max(len(sample["text"]) for sample in samples) == 60
    assert f"sample at step 12:\nthe {samples[-1]['text']}" in done.stderr

    emissions = reference.summary(run)["emissions"]
    assert emissions["co2_grams"] == pytest.approx(50 * emissions["kwh"]) and emissions["grid_intensity"] == 50
    assert emissions["kwh"] == pytest.approx(sum(part["kwh"] for part in emissions["parts"].values()))
    assert emissions["parts"]["memory"] == {
        "kwh": pytest.approx(10 * reference.summary(run)["seconds"] / 3.6e6, rel=0.2),
        "method": "estimated",
    }
    assert "50 g/kWh" in done.stdout and "estimated" in done.stdout
    assert "from 0 to 5000" in project.attempt(settings, "other", env={"LUTHIER_GRID_INTENSITY": "coal"}).stderr


def test_the_default_warm_up_ends_before_the_decay_does(project, new):
    run = project.train(new() | {"training.steps": 100, "training.decay_steps": 3})
    assert [step["learning_rate"] for step in driver.events(run, "step")[:4:3]] == [3e-3, 0]
    assert driver.results("evaluate", run)[0]["validation"] == pytest.approx(reference.summary(run)["validation"])


def test_a_resume_with_an_empty_cache_is_exact_and_counts_earlier_energy(project, new):
    settings = new(tokenizer="bpe", dropout=0.2) | {"training.steps": 70, "training.checkpoint_every": 69}
    run = project.train(settings)
    expected, state = reference.weight_bytes(run), run / "checkpoints/step-000069/state.json"
    assert driver.events(run, "step")[-1]["epoch"] > 2
    for folder in ("model", "checkpoints/step-000070"):
        shutil.rmtree(run / folder)
    saved = json.loads(state.read_text())
    saved["progress"]["emissions"]["parts"]["cpu"]["kwh"] = 3.0
    state.write_text(json.dumps(saved))
    project.train(settings, env={"LUTHIER_CACHE_DIR": str(project.folder / "cache")})
    assert reference.weight_bytes(run) == expected
    assert reference.summary(run)["emissions"]["kwh"] == pytest.approx(3, rel=1e-3)

    other = {"training.micro_batch_size": 3, "training.recompute": True}
    plain = project.train(settings | other, "plain", env={"LUTHIER_KERNELS": "plain"})
    assert reference.losses(plain) == pytest.approx(reference.losses(run), rel=1e-3)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_nanogpts_files_keep_their_ids(project, new, protocol):
    text = TEXT + "".join(map(chr, range(0x4E00, 0x4E00 + 1200))) + TEXT
    rows = project.tokens(new() | write_nanogpt(project.folder, protocol, text))
    (folder := project.folder / "nano").mkdir()
    write_nanogpt(folder, protocol, text)
    assert project.tokens(new() | {"data.train": folder, "data.validation": folder}) == rows
    for split, name in [("train", "train.bin"), ("validation", "val.bin")]:
        ids = [token for row in rows if row["split"] == split for token in row["input_ids"][1:]]
        assert ids[:-1] == np.fromfile(project.folder / name, np.uint16)[1:].tolist()


def test_a_vocabulary_is_never_mistaken_for_another(project, new, pretrained):
    """Known fault 22."""
    gpt2, files = pretrained("distilbert/distilgpt2"), write_nanogpt(project.folder)
    tokenizer = AutoTokenizer.from_pretrained(gpt2)
    # Characters reach a BPE model as their text, and not as their ids.
    [first, *_] = project.tokens({"task": "text", "model": gpt2, "data.max_length": 32, **files})
    assert first["input_ids"] == tokenizer(TEXT)["input_ids"][:32]

    run = project.train(new() | files)
    refused = driver.run("chat", run, "--prompt", "the ñ")
    assert refused.returncode == 2 and "'ñ' (U+00F1) is not among the characters" in refused.stderr
    with pytest.raises(Exception, match="Unk token"):
        AutoTokenizer.from_pretrained(run / "model")("the ñ")
    assert "sample_prompt: 'ñ'" in project.attempt(new() | {"evaluation.sample_prompt": "ñ"}, "other").stderr

    project.write_rows([{"prompt": "a", "answer": "the"}])
    assert "data.added_tokens adds" in project.attempt({"model": run}, "other").stderr
    [row] = project.tokens({"model": run, "data.added_tokens": ["### User:", "### Assistant:"]})
    assert sum(label >= 0 for label in row["labels"]) == len("the") + 1

    (project.folder / "meta.pkl").write_bytes(pickle.dumps({"itos": {0: "a"}}))
    assert "which its meta.pkl lacks" in project.attempt(new() | files, "other").stderr
    (project.folder / "meta.pkl").write_bytes(pickle.dumps({"itos": random.Random}))
    assert "not a pickle of plain numbers" in project.attempt(new() | files, "other").stderr
    (project.folder / "meta.pkl").unlink()
    assert "so they are not GPT-2's" in project.attempt(new(tokenizer=str(gpt2)) | files, "other").stderr

    ids = tokenizer(TEXT * 60)["input_ids"]
    np.array(ids, np.uint16).tofile(project.folder / "train.bin")
    files["data.validation"] = "none"
    assert "`model.tokenizer: gpt2`" in project.attempt(new() | files, "other").stderr
    rows = project.tokens(new(tokenizer=str(gpt2), context=512) | files)
    assert len(ids) > 1 << 16 and [token for row in rows for token in row["input_ids"][1:]] == [*ids[1:], 50256]


def test_a_new_model_can_be_taught_to_chat(project, new):
    run = project.train(new(tokenizer="bpe", context=256) | {"data.validation": "none"}, "base")
    tuned = project.train({"model": run})
    tokenizer, [row, *_] = AutoTokenizer.from_pretrained(tuned / "model"), project.tokens({"model": run})
    assert tokenizer.apply_chat_template(conversations(1)[0]["messages"])["input_ids"] == row["input_ids"]
    assert "User" in tokenizer.decode(row["input_ids"])
