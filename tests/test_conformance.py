"""The engine's arithmetic against Transformers, PEFT and PyTorch, in fp32."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, get_scheduler

import driver
import reference
from random_models import ARCHITECTURES, conversations
from reference import assert_close, checkpoint

KERNELS = [pytest.param({}, id="fused"), pytest.param({"LUTHIER_KERNELS": "plain"}, id="plain")]
SCHEDULES = dict(zip(ARCHITECTURES, ["cosine", "linear", "constant"] * 3, strict=True))


@pytest.mark.parametrize("env", KERNELS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_logits_and_cached_generation(tiny, architecture, env):
    folder = tiny(architecture)
    model, tokenizer = reference.load(folder), AutoTokenizer.from_pretrained(folder)
    generator = torch.Generator().manual_seed(1)
    sequences = [torch.randint(300, (length,), generator=generator).tolist() for length in (200, 1, 33)]
    messages = [{"role": "user", "content": "the maple neck bends"}]
    prompt = torch.tensor([tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]])
    expected = model.generate(prompt, max_new_tokens=100, do_sample=False)[0, prompt.shape[1] :]
    with driver.session(folder, env=env) as engine:
        assert_close(engine.logits(sequences), reference.logits(model, sequences))
        parts = [sequences[0][start:end] for start, end in [(0, 20), (20, 21), (21, 23), (23, 199), (199, 200)]]
        assert_close(engine.logits(parts, cached=True), reference.logits(model, sequences[:1]))
        answer = engine.answer(messages[0]["content"], max_new_tokens=100)
    assert answer["tokens"] == len(expected)
    # A character that the last token leaves unfinished is not streamed.
    assert answer["text"] == tokenizer.decode(expected, skip_special_tokens=True).rstrip("\ufffd")


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("env", KERNELS)
@pytest.mark.parametrize("lora", [{"rank": 5, "alpha": 12}, "none"], ids=["lora", "full"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_ten_steps_of_losses_gradients_and_weights(project, tiny, architecture, lora, env):
    # 18 rows in batches of 4, so that every epoch ends with a short step. The epsilon is large because Adam would
    # turn rounding noise in a gradient that is truly zero, as a key's bias has, into a full-sized step.
    training = {"steps": 10, "batch_size": 4, "micro_batch_size": 3, "shuffle": False, "precision": "fp32"}
    training |= {"learning_rate": 3e-3, "warmup_steps": 2, "schedule": SCHEDULES[architecture], "betas": [0.8, 0.95]}
    training |= {"epsilon": 1e-5, "weight_decay": 0.1, "gradient_clip": 0.5}
    settings = {"model": tiny(architecture), "lora": lora, "training": training}
    run = project.train({**settings, "training.checkpoint_every": 1, "training.keep_checkpoints": 10}, env=env)
    rows, model = project.tokens(settings), reference.load(tiny(architecture))
    if lora != "none":
        model = get_peft_model(model, LoraConfig(r=5, lora_alpha=12, target_modules="all-linear")).eval()
    parameters = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    assert parameters.keys() == checkpoint(run, 1).keys()
    if lora != "none":
        # The warm-up's first rate is 0, so the first checkpoint holds the adapter as it began.
        for name, start in checkpoint(run, 1).items():
            assert start.std() == pytest.approx(parameters[name].std().item(), rel=0.2)
            parameters[name].data.copy_(start)

    groups = [
        {"params": [p for p in parameters.values() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.8, 0.95), eps=1e-5)
    schedule = get_scheduler(SCHEDULES[architecture].replace("constant", "constant_with_warmup"), optimizer, 2, 10)
    events = driver.events(run, "step")
    assert len(events) == 10
    for index, event in enumerate(events):
        loss = reference.loss(model, rows[index % 5 * 4 :][:4])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters.values(), 0.5)
        expected = (loss.item(), norm.item(), schedule.get_last_lr()[0])
        assert (event["loss"], event["gradient_norm"], event["learning_rate"]) == pytest.approx(expected, rel=1e-4)
        optimizer.step()
        # The first moment is a running mean of the clipped gradients, so it checks every one of them.
        moments, weights = checkpoint(run, index + 1, "optimizer"), checkpoint(run, index + 1)
        for name, parameter in parameters.items():
            assert_close(moments[f"{name}.exp_avg"], optimizer.state[parameter]["exp_avg"], 1e-3, name)
            assert_close(weights[name], parameter.data, 1e-3, name)
        schedule.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_logits_of_real_models(pretrained, name):
    folder = pretrained(name)
    texts = ["Photosynthesis turns light, water and carbon dioxide into sugar. " * 9, "def add(a, b):\n    return"]
    sequences = AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
    with driver.session(folder) as engine:
        assert_close(engine.logits(sequences), reference.logits(reference.load(folder), sequences))


OLD_CONFIGS = {
    "qwen3": {
        "rope_theta": 500.0,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    },
    "gemma3_text": {"rope_theta": 5000.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    | {"rope_local_base_freq": 100.0, "layer_types": None, "sliding_window_pattern": 2},
    "phi3": {"partial_rotary_factor": 0.5, "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}}
    | {"rope_scaling": {"type": "su", "short_factor": [1.0, 1.5, 2.0, 3.0]}},
    "gpt_neox": {"rotary_pct": 0.25, "rotary_emb_base": 10000},
}


@pytest.mark.parametrize("architecture", OLD_CONFIGS)
def test_a_transformers_4_config_gives_the_same_model(tiny, tmp_path, architecture):
    folder = shutil.copytree(tiny(architecture), tmp_path / "old")
    reference.edit_json(folder / "config.json", rope_parameters=None, **OLD_CONFIGS[architecture])
    with driver.session(folder) as old, driver.session(tiny(architecture)) as new:
        assert torch.equal(old.logits([list(range(150))]), new.logits([list(range(150))]))


@pytest.mark.parametrize("lora", [{"dropout": 0.2}, "none"], ids=["lora", "full"])
def test_passes_recomputation_and_kernels_do_not_change_the_maths(project, lora):
    """Known faults 8 and 9: answers of very different lengths, and a short last batch."""
    project.write_rows([{"prompt": "a", "answer": "yes " * (200 if row % 2 else 1)} for row in range(9)])
    settings = {"lora": lora, "training.epochs": 3, "training.epsilon": 1e-5}
    whole = project.train(settings, "whole")
    tokens = sum(len(row["input_ids"]) for row in project.tokens())
    assert (reference.summary(whole)["steps"], reference.summary(whole)["tokens"]) == (9, 3 * tokens)
    for name, changes, env in [
        ("single", {"training.micro_batch_size": 1}, {}),
        ("recomputed", {"training.micro_batch_size": 3, "training.recompute": True, "resources.threads": 3}, {}),
        ("plain", {}, {"LUTHIER_KERNELS": "plain"}),
    ]:
        run = project.train({**settings, **changes}, name, env=env)
        for key in ("loss", "gradient_norm"):
            found, expected = ([event[key] for event in driver.events(r, "step")] for r in (run, whole))
            assert found == pytest.approx(expected, rel=1e-4)
        for key, moment in checkpoint(whole, 9, "optimizer").items():
            assert_close(checkpoint(run, 9, "optimizer")[key], moment, 1e-3, key)


def test_dropout_changes_training_but_not_the_seed_s_repeatability(project):
    runs = [project.train({"lora.dropout": rate}, f"run{index}") for index, rate in enumerate([0, 0.3, 0.3])]
    plain, dropped, again = map(reference.weight_bytes, runs)
    assert plain != dropped and dropped == again


@pytest.mark.parametrize("env", KERNELS)
def test_packed_rows_do_not_see_each_other(tiny, env):
    """Known fault 10. GPT-2's learned positions would show a count that failed to restart."""
    second = list(range(50, 90))
    with driver.session(tiny("gpt2"), env=env) as engine:
        after_one, after_another = (engine.logits([[first] * 70, second])[70:] for first in (5, 6))
        assert torch.equal(after_one, after_another)
        assert_close(after_one, engine.logits([second]), 1e-5)


@pytest.mark.parametrize("lora", [{}, "none"], ids=["lora", "full"])
def test_bf16_tracks_fp32(project, lora):
    project.write_rows(conversations(60))
    runs = [project.train({"lora": lora, "training.steps": 40, "training.precision": p}, p) for p in ("fp32", "bf16")]
    exact, rounded = ([event["loss"] for event in driver.events(run, "step")] for run in runs)
    assert exact[-1] < 0.9 * exact[0]
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.01)


def test_a_cpu_without_bf16_takes_the_fused_fp32_path(project):
    native = project.train({}, "native")
    run = project.train({"training.precision": "auto"}, env={"ONEDNN_MAX_CPU_ISA": "AVX2"})
    environment = driver.events(run, "started")[0]["environment"]
    assert (environment["precision"], environment["fused_kernels"]) == ("fp32", True)
    assert reference.summary(run)["train_loss"] == pytest.approx(reference.summary(native)["train_loss"], rel=1e-5)
