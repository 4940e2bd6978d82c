"""Optimisers, schedules, adapters, quantisation and augmentations."""

import json
import shutil

import pytest
import torch
from bitsandbytes import functional as bitsandbytes
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer, get_scheduler

import driver
import reference
from random_models import conversations
from reference import assert_close, checkpoint, losses
from rows import HEADS, judged, pairs

SEQUENCES = [list(range(5, 60))]
OPTIMIZERS = {
    "adam": lambda groups: torch.optim.Adam(groups, eps=1e-5),
    "sgd": lambda groups: torch.optim.SGD(groups, momentum=0.9, nesterov=True),
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, alpha=0.9, momentum=0.9, eps=1e-5),
    "adadelta": lambda groups: torch.optim.Adadelta(groups, eps=1e-5),
    "adagrad": lambda groups: torch.optim.Adagrad(groups, eps=1e-5),
    "adafactor": lambda groups: torch.optim.Adafactor(groups, eps=(1e-5, 1e-3)),
}
SCHEDULES = [("polynomial", {"power": 2.0, "lr_end": 0}), ("cosine_with_restarts", {"num_cycles": 2})]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimisers_schedules_rates_and_freezing_against_pytorch(project, tiny, name):
    rate, (schedule, shape) = 0.3 if name == "adadelta" else 2e-3, SCHEDULES[len(name) % 2]
    training = {"steps": 8, "batch_size": 4, "shuffle": False, "precision": "fp32", "optimizer": name}
    training |= {"learning_rate": rate, "schedule": schedule, "warmup_steps": 1, "weight_decay": 0.1}
    training |= {"learning_rates": {"mlp": rate / 2, "layers.1.mlp": rate * 2}, "freeze": ["embed", "0.self_attn"]}
    training |= {} if name == "sgd" else {"epsilon": 1e-5}
    settings = {"model": tiny("mistral"), "lora": "none", "training": training}
    run, rows, model = project.train(settings), project.tokens(settings), reference.load(tiny("mistral"))
    start, groups = {key: value.clone() for key, value in model.state_dict().items()}, []
    for key, parameter in model.named_parameters():
        if parameter.requires_grad_("embed" not in key and "0.self_attn" not in key).requires_grad:
            share = 2 if "layers.1.mlp" in key else 0.5 if "mlp" in key else 1
            groups.append({"params": [parameter], "lr": rate * share, "weight_decay": 0.1 * (parameter.ndim - 1)})
    optimizer = OPTIMIZERS[name](groups)
    optimizer.defaults["lr"] = rate
    scheduler = get_scheduler(schedule, optimizer, 1, 8, shape)
    for step in range(8):
        reference.loss(model, rows[step % 5 * 4 :][:4]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    for key, trained in load_file(run / "model/model.safetensors").items():
        assert_close(trained - start[key], model.state_dict()[key] - start[key], 5e-3, key)


def test_8_bit_moments_and_fp16_follow_the_exact_run(project):
    project.write_rows(conversations(60))
    settings = {"lora": "none", "training.steps": 40}
    exact = losses(project.train(settings))
    for name, change in [("bytes", {"training.optimizer": "adamw_8bit"}), ("half", {"training.precision": "fp16"})]:
        found = losses(project.train(settings | change, name))
        assert found != exact and found == pytest.approx(exact, rel=0.01) and exact[-1] < 0.7 * exact[0]


def test_an_fp16_step_that_overflows_is_taken_again(project):
    project.write_rows([{"text": row["text"], "score": 900} for row in judged(8)])
    runs = [project.train({"task": "regression", "training.precision": name}, name) for name in ("fp32", "fp16")]
    assert losses(runs[1]) == pytest.approx(losses(runs[0]), rel=0.01)
    assert json.loads((runs[1] / "checkpoints/step-000006/state.json").read_text())["progress"]["loss_scale"][0] < 16


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Model has `tie_word")
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"use_dora": True, "modules_to_save": ["embed_tokens"]}),
        ("gpt2", {"use_dora": True, "use_rslora": True}),
        ("qwen2", {"use_rslora": True, "target_modules": r".*\.1\..*[qv]_proj", "modules_to_save": ["lm_head"]}),
    ],
)
def test_training_goes_on_from_a_peft_adapter_as_peft_would(project, tiny, architecture, options):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options}, task_type="CAUSAL_LM")
    model = get_peft_model(reference.load(tiny(architecture)), config).eval()
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(project.folder / "start")
    trained = [p for name, p in model.named_parameters() if p.requires_grad_("lora_" in name).requires_grad]
    settings = {"model": project.folder / "start", "training.shuffle": False, "training.steps": 3}
    settings |= {"training.optimizer": "sgd", "training.momentum": 0, "training.schedule": "constant"}
    run, rows = project.train(settings | {"training.learning_rate": 0.1}), project.tokens(settings)
    optimizer = torch.optim.SGD(trained, 0.1)
    for step, event in enumerate(driver.events(run, "step")):
        loss = reference.loss(model, rows[step * 4 :][:4])
        loss.backward()
        expected = loss.item(), torch.nn.utils.clip_grad_norm_(trained, 1).item()
        assert (event["loss"], event["gradient_norm"]) == pytest.approx(expected, rel=1e-3)
        optimizer.step(), optimizer.zero_grad()
    adapted = PeftModel.from_pretrained(reference.load(tiny(architecture)), project.export(run, "adapter")).eval()
    for exported in (reference.load(project.export(run, "merged")), adapted):
        assert_close(reference.logits(exported, SEQUENCES), reference.logits(model, SEQUENCES), 1e-3)
    whole = project.train(settings | {"lora": "none"}, "whole")
    assert losses(whole)[0] == pytest.approx(losses(run)[0], rel=1e-5)


@pytest.mark.parametrize("env", [{}, {"LUTHIER_KERNELS": "plain"}], ids=["fused", "plain"])
@pytest.mark.parametrize(("architecture", "kind"), [("qwen2", "nf4"), ("gpt2", "int8")])
def test_a_quantised_run_exports_the_model_that_it_trained(project, tiny, architecture, kind, env):
    """Known fault 21."""
    base, lora = tiny(architecture), {"rank": 4, "targets": ["v_proj" if kind == "nf4" else "c_attn"], "dora": True}
    settings = {"model": base, "lora": lora, "quantization": kind, "training.learning_rate": 0.03}
    run = project.train(settings, env=env)
    merged, original = reference.load(project.export(run, "merged")), reference.load(base)
    with driver.session(base, run / "model", env=env) as engine:
        assert_close(reference.logits(merged, SEQUENCES), engine.logits(SEQUENCES))
    key = "model.layers.0.mlp.up_proj.weight" if kind == "nf4" else "transformer.h.0.mlp.c_fc.weight"
    held, stored = merged.state_dict()[key], original.state_dict()[key]
    if kind == "nf4":
        assert_close(held, bitsandbytes.dequantize_4bit(*bitsandbytes.quantize_4bit(stored, quant_type="nf4")), 1e-6)
    else:
        assert 0 < (held - stored).abs().max() <= stored.abs().max() / 254

    # The same run on those weights, held densely, takes the same steps.
    still = project.train(settings | {"training.steps": 1, "training.warmup_steps": 1}, "still")
    dense = project.train(settings | {"model": project.export(still, "merged"), "quantization": "none"}, "dense")
    assert losses(run) == pytest.approx(losses(dense), rel=1e-3) and losses(run)[-1] < losses(run)[0]


def test_an_unfrozen_layer_is_not_quantised(project, tiny):
    settings = {"quantization": "nf4", "lora.unfreeze": ["1.mlp"], "training.steps": 1, "training.warmup_steps": 1}
    merged, base = reference.load(project.export(project.train(settings), "merged")), reference.load(tiny("llama"))
    layers = zip(merged.model.layers, base.model.layers, strict=True)
    assert [torch.equal(ours.mlp.up_proj.weight, theirs.mlp.up_proj.weight) for ours, theirs in layers] == [False, True]


@pytest.mark.filterwarnings("ignore:Model has `tie_word")
@pytest.mark.parametrize(("architecture", "lora"), [("llama", {}), ("gpt_neox", {}), ("mistral", "none")])
def test_added_tokens_are_learned_and_exported(project, tiny, architecture, lora):
    project.write_rows([{"prompt": f"<ask> {n}", "answer": "<tell> <done>"} for n in range(8)])
    settings = {"model": tiny(architecture), "lora": lora, "data.added_tokens": ["<ask>", "<tell>", "<done>"]}
    run = project.train(settings | {"training.steps": 40, "training.learning_rate": 0.01})
    folder, [row, *_] = project.export(run, "merged"), project.tokens(settings)
    tokenizer, merged = AutoTokenizer.from_pretrained(folder), reference.load(folder)
    assert merged.config.vocab_size == len(tokenizer) == len(AutoTokenizer.from_pretrained(tiny(architecture))) + 3
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "<ask> 0"}], add_generation_prompt=True)
    assert row["input_ids"][: len(prompt.input_ids)] == prompt.input_ids and len(tokenizer) - 3 in prompt.input_ids
    assert reference.loss(merged, [row]) < 0.2
    assert driver.results("chat", run, "--prompt=<ask> 1")[0]["text"] == "<tell> <done>"
    if lora != "none":
        adapted = AutoPeftModelForCausalLM.from_pretrained(project.export(run, "adapter")).eval()
        assert_close(reference.logits(adapted, [row["input_ids"]]), reference.logits(merged, [row["input_ids"]]))


def test_random_weights_start_from_a_uniform_guess(project, tiny):
    run = project.train({"pretrained": False, "lora": "none", "training.steps": 30})
    vocabulary = reference.load(project.export(run, "merged")).config.vocab_size
    assert losses(run)[0] == pytest.approx(torch.tensor(vocabulary).log().item(), rel=0.02) and losses(run)[-1] < 4.5


def test_each_augmentation_changes_training_alone(project):
    project.write_rows(conversations(24, most_turns=4))
    settings = {"data.validation": 0.25, "evaluation.before_training": True, "training.epochs": 2}
    plain = project.train(settings)
    for name, strength, least, most in [
        ("neftune", 10, 1, 1),
        ("token_mask", 0.3, 0.65, 0.75),
        ("skip_parent", 1, 0.25, 0.5),
        ("random_parent", 1, 1.01, 1.3),
    ]:
        run = project.train({**settings, f"augmentation.{name}": strength}, name)
        assert least <= reference.summary(run)["tokens"] / reference.summary(plain)["tokens"] <= most, name
        assert losses(run)[0] != losses(plain)[0]
        assert driver.events(run, "evaluated")[0] == driver.events(plain, "evaluated")[0]


def test_sampling_and_settings_in_epochs(project):
    project.write_rows(conversations(400))
    settings = {"data.validation": 0.25, "data.sample": 0.1, "data.validation_sample": 0.01, "training.epochs": 2}
    settings |= {"training.drop_last": True, "training.warmup_epochs": 0.3, "evaluation.every_epochs": 0.6}
    run = project.train(settings | {"training.learning_rate_floor": 0.5, "training.schedule": "linear"})
    [started] = driver.events(run, "started")
    assert (started["train_rows"], started["validation_rows"], started["steps"]) == (30, 10, 14)
    assert [event["step"] for event in driver.events(run, "evaluated")] == [4, 8, 12, 14]
    rates = [0, 0.5, *(max(0.5, 1 - step / 12) for step in range(12))]
    assert [event["learning_rate"] / 3e-3 for event in driver.events(run, "step")] == pytest.approx(rates)
    assert len(project.tokens(settings | {"data.train_on_validation": True})) == 40 + 10


def test_early_stopping_keeps_and_reports_the_best_weights(project):
    project.write_rows(judged(40))
    settings = {**HEADS["words"], "data.validation": 0.4, "training.steps": 500, "training.patience": 3}
    run = project.train(settings | {"evaluation.every": 2, "evaluation.best_by": "auc"})
    evaluated, summary = driver.events(run, "evaluated"), reference.summary(run)
    best = max(evaluated, key=lambda event: event["scores"]["auc"])
    assert (summary["kept_step"], summary["steps"], summary["validation"]) == (
        best["step"],
        best["step"] + 6,
        best["scores"],
    )
    assert driver.results("evaluate", run)[0]["validation"] == pytest.approx(best["scores"], rel=1e-4)
    saved = load_file(run / "model/adapter_model.safetensors")["base_model.model.score.weight"]
    assert torch.equal(saved, checkpoint(run, best["step"])["score.weight"])


AUGMENTED = {"augmentation": {"neftune": 5, "token_mask": 0.1, "skip_parent": 0.5, "random_parent": 0.5}}
RESUMED = {
    "preference": (
        pairs,
        {"task": "preference", "training.loss": "kto_pair", "training.micro_batch_size": 2, **AUGMENTED},
    ),
    "lost reference": (pairs, {"task": "preference", "lora": "none", "training.optimizer": "adafactor"}),
    "classification": (judged, {**HEADS["several"], "quantization": "nf4", "training.optimizer": "adamw_8bit"}),
    "regression": (judged, {**HEADS["number"], "training.precision": "fp16", "training.optimizer": "rmsprop"}),
    "chat": (conversations, {"lora": {"dora": True, "dropout": 0.1}, "training.patience": 9, **AUGMENTED}),
}


@pytest.mark.parametrize("name", RESUMED)
def test_every_task_resumes_to_the_same_bytes(project, name):
    rows, settings = RESUMED[name]
    project.write_rows(rows(18))
    settings = settings | {"data.validation": 0.2, "training.steps": 10, "training.checkpoint_every": 5}
    settings |= {"training.keep_checkpoints": 10, "training.drop_last": True}
    whole = project.train(settings, "whole")
    cut = shutil.copytree(whole, project.folder / "run", ignore=shutil.ignore_patterns("model", "summary.json"))
    for folder in (cut / "checkpoints").iterdir():
        if int(folder.name[5:]) > 5:
            shutil.rmtree(folder)
    if name == "lost reference":
        (cut / "reference.bin").write_bytes(b"damaged" * 9)
    project.train(settings)
    notes = [note["message"] for note in driver.events(cut, "note")]
    assert "resuming after step 5, exactly" in notes
    assert sum(note.startswith("scored") for note in notes) == {"preference": 1, "lost reference": 2}.get(name, 0)
    assert reference.weight_bytes(cut) == reference.weight_bytes(whole) and losses(cut) == losses(whole)
    assert reference.summary(cut)["validation"] == reference.summary(whole)["validation"]
