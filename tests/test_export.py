"""An export is the model that was trained."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import driver
import reference
from random_models import ARCHITECTURES, conversations
from reference import assert_close

SEQUENCES = [list(range(3, 90))]


def assert_has_the_runs_loss(model, project, run, settings, tolerance=1e-5):
    rows = [row for row in project.tokens(settings) if row["split"] == "validation"]
    with torch.no_grad():
        loss = reference.loss(model, rows).item()
    assert loss == pytest.approx(reference.summary(run)["validation"]["loss"], rel=tolerance)


@pytest.mark.parametrize("lora", [{"rank": 4}, "none"], ids=["lora", "full"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_exports_give_the_trained_loss_logits_and_answers(project, tiny, architecture, lora):
    """Also known fault 17: llama and gpt2 are tied here, and stay so."""
    base = tiny(architecture)
    settings = {"model": base, "lora": lora, "data.validation": 0.25, "data.system_prompt": 'a "loud"\n{{ string }}'}
    run = project.train(settings)
    folder = project.export(run, "merged")
    merged, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and merged.dtype == torch.float32
    assert_has_the_runs_loss(merged, project, run, settings)
    with driver.session(*((run / "model", None) if lora == "none" else (base, run / "model"))) as engine:
        trained = engine.logits(SEQUENCES)
    assert_close(reference.logits(merged, SEQUENCES), trained)
    assert (trained - reference.logits(reference.load(base), SEQUENCES)).abs().max() > 0.1
    if lora != "none":
        adapted = AutoPeftModelForCausalLM.from_pretrained(project.export(run, "adapter")).eval()
        assert_close(reference.logits(adapted, SEQUENCES), trained)
        assert_has_the_runs_loss(adapted, project, run, settings)

    tokenizer, predictions = AutoTokenizer.from_pretrained(folder), driver.read_lines(run / "predictions.jsonl")
    chats = [
        conversations(18)[row["line"] - 1]["messages"] for row in project.tokens(settings) if row["split"] != "train"
    ]
    for prediction, chat in zip(predictions, chats, strict=True):
        inputs = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, return_tensors="pt")
        answer = merged.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert prediction["input"] == tokenizer.decode(inputs["input_ids"][0]) and "{{ string }}" in prediction["input"]
        assert prediction["target"] == chat[-1]["content"]
        assert prediction["prediction"] == tokenizer.decode(answer, skip_special_tokens=True).rstrip("\ufffd")


def test_a_real_model_from_the_hub_learns_and_exports_exactly(project):
    example = driver.ROOT / "examples/tickets.jsonl"
    settings = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data.train": example, "data.limit": 20}
    settings |= {"data.validation": 0.2, "training.learning_rate": 1e-3, "evaluation.before_training": True}
    exact, automatic = (project.train({**settings, "training.precision": p}, p) for p in ("fp32", "auto"))
    before, *_, after = (event["scores"]["loss"] for event in driver.events(exact, "evaluated"))
    assert after < before / 2
    curves = [[event["loss"] for event in driver.events(run, "step")] for run in (exact, automatic)]
    assert curves[1] == pytest.approx(curves[0], rel=0.03)
    assert_has_the_runs_loss(reference.load(project.export(exact, "merged")), project, exact, settings, 1e-4)
    assert_has_the_runs_loss(reference.load(project.export(automatic, "merged")), project, automatic, settings, 0.02)
    adapter = project.export(exact, "adapter")
    assert len(json.loads((adapter / "adapter_config.json").read_text())["revision"]) == 40
    assert_has_the_runs_loss(
        AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32).eval(), project, exact, settings, 1e-4
    )


def test_16_bit_exports_are_the_fp32_one_rounded_once(project):
    run = project.train()
    exact = load_file(project.export(run, "merged") / "model.safetensors")
    for name, dtype in [("bf16", torch.bfloat16), ("fp16", torch.float16)]:
        rounded = AutoModelForCausalLM.from_pretrained(project.export(run, "merged", f"--dtype={name}"))
        assert rounded.dtype == dtype
        assert all(torch.equal(rounded.state_dict()[key], tensor.to(dtype)) for key, tensor in exact.items())


def test_keeping_the_best_saves_and_scores_those_weights(project):
    # Nothing in the training rows helps with these, so the validation loss soon rises.
    project.write_rows([{"prompt": "a", "answer": f"QZ{row}X"} for row in range(6)], "held.jsonl")
    settings = {"data.validation": project.folder / "held.jsonl", "lora": "none", "training.steps": 20}
    settings |= {
        "training.keep": "best",
        "training.keep_checkpoints": 1,
        "evaluation.every": 2,
        "evaluation.batches": 1,
    }
    run = project.train(settings)
    best = min(driver.events(run, "evaluated"), key=lambda event: event["scores"]["loss"])["step"]
    assert reference.summary(run)["kept_step"] == best < 20
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [f"step-{best:06}", "step-000020"]
    assert all(
        torch.equal(t, reference.checkpoint(run, best)[k])
        for k, t in load_file(run / "model/model.safetensors").items()
    )
    assert_has_the_runs_loss(reference.load(run / "model"), project, run, settings)


def test_an_adapter_on_a_tied_head_is_refused(project):
    """Known fault 18."""
    done = project.attempt({"lora.targets": ["lm_head"]})
    assert done.returncode == 2 and "`lm_head` cannot take an adapter" in done.stderr


def test_only_targeted_layers_change(project, tiny):
    merged = load_file(project.export(project.train({"lora.targets": ["v_proj"]}), "merged") / "model.safetensors")
    changed = [
        k for k, tensor in load_file(tiny("llama") / "model.safetensors").items() if not torch.equal(tensor, merged[k])
    ]
    assert changed == [f"model.layers.{layer}.self_attn.v_proj.weight" for layer in (0, 1)]


def rewritten(project, source, change):
    folder = shutil.copytree(source, project.folder / "rewritten", dirs_exist_ok=True)
    save_file(change(load_file(source / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_tied_tensor_is_found_under_either_name_and_no_other_may_be_missing(project, tiny):
    """Known fault 19."""
    base = tiny("llama")
    renamed = rewritten(project, base, lambda t: {k.replace("model.embed_tokens", "lm_head"): v for k, v in t.items()})
    with driver.session(renamed) as engine:
        assert_close(engine.logits(SEQUENCES), reference.logits(reference.load(base), SEQUENCES))
    for change, message in [
        (lambda t: {k: v for k, v in t.items() if k != "model.norm.weight"}, "`model.norm.weight` is missing"),
        (lambda t: {**t, "model.norm.weight": torch.ones(3)}, "has shape [3]"),
        (lambda t: {**t, "model.norm.bias": torch.ones(64)}, "`model.norm.bias` has no place"),
    ]:
        done = project.attempt({"model": rewritten(project, base, change)})
        assert done.returncode == 2 and message in done.stderr


def test_a_head_that_differs_from_its_tied_embedding_is_kept(project, tiny):
    """Known fault 17."""
    base = rewritten(project, tiny("llama"), lambda t: {**t, "lm_head.weight": -t["model.embed_tokens.weight"]})
    settings = {"model": base, "data.validation": 0.25}
    run = project.train(settings)
    merged = reference.load(project.export(run, "merged"))
    assert not merged.config.tie_word_embeddings and torch.equal(
        merged.lm_head.weight, -merged.model.embed_tokens.weight
    )
    assert_has_the_runs_loss(merged, project, run, settings)


def test_a_changed_base_model_or_an_existing_output_is_refused(project, tiny):
    run = project.train({"model": rewritten(project, tiny("llama"), lambda tensors: tensors)})
    done = driver.run("export", run, "--format=merged", "--output", project.folder)
    assert done.returncode == 2 and "already exists" in done.stderr
    rewritten(project, tiny("llama"), lambda tensors: {name: 2 * tensor for name, tensor in tensors.items()})
    done = driver.run("export", run, "--format=merged", "--output", project.folder / "out")
    assert done.returncode == 2 and "has changed" in done.stderr and not (project.folder / "out").exists()
    assert "has changed" in driver.run("chat", project.export(run, "adapter"), "--prompt=a").stderr


def test_a_finished_run_follows_its_moved_base_model(project, tiny):
    base = shutil.copytree(tiny("llama"), project.folder / "base")
    run = project.train({"model": base})
    weights, moved = reference.weight_bytes(run), base.rename(project.folder / "moved")
    assert "if it has moved" in driver.run("chat", run, "--prompt=a").stderr
    assert reference.weight_bytes(project.train({"model": moved})) == weights
    assert (project.export(run, "merged") / "model.safetensors").exists()
