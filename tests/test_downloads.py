"""Cards, predictions, logs, and models from checkpoints."""

import contextlib
import csv
import io
import json
import re
import shutil

import pytest
import yaml
from huggingface_hub import ModelCard

import driver
import reference
from random_models import make_model, make_tokenizer
from random_translators import translations
from rows import judged

MARKERS = {"data.markers": {"prompt": "<|prompt|>", "answer": "<|answer|>"}}
TASKS = {
    "chat": {},
    "added tokens": {**MARKERS, "data.added_tokens": ["<|prompt|>", "<|answer|>"]},
    "text": {"task": "text", "data.columns": {"text": "text"}},
    "new": {"task": "text", "data.columns": {"text": "text"}, "model": {"layers": 1, "heads": 2, "width": 16}},
    "labels": {"task": "classification", "data.columns": {"text": "text", "label": "kind"}},
    "flags": {"task": "classification", "data.columns": {"text": "text", "label": ["no", "a"]}, **MARKERS},
    "regression": {"task": "regression", "data.columns": {"text": "text", "score": "size"}},
    "seq2seq": {"task": "seq2seq", "data.source_language": "en", "data.target_language": "de"},
}


def settings_for(project, tiny, name):
    if "data.columns" in TASKS[name] or name == "seq2seq":
        project.write_rows(translations(18) if name == "seq2seq" else judged(18))
    if name == "text":
        return TASKS[name] | {
            "model": make_model(project.folder / "base", tokenizer=make_tokenizer(sentencepiece=True))
        }
    return TASKS[name] | ({"model": tiny("t5"), "lora": {"rank": 2}} if name == "seq2seq" else {})


def run_card(folder):
    """What its code prints, and the names that it sets."""
    [code], names = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S), {}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code.replace('MODEL = "."', f'MODEL = "{folder}"'), names)
    return printed.getvalue(), names


@pytest.mark.parametrize("name", TASKS)
def test_the_card_s_code_gives_luthier_s_own_answer(project, tiny, name):
    run = project.train(settings_for(project, tiny, name))
    for kind in ["merged", "adapter"][: 1 if name == "new" else 2]:
        printed, names = run_card(project.export(run, kind))
        [answer] = driver.results("chat", run, "--prompt", names["text"], *["--max-new-tokens=8"] * ("output" in names))
        if name == "text":
            assert names["inputs"]["input_ids"][0, 0] == 0 and printed.strip()
        elif "output" in names:
            assert printed.startswith(answer["text"].rstrip("\ufffd"))
            assert names["inputs"]["input_ids"].shape[1] == answer["prompt_tokens"]
        else:
            assert eval(printed) == pytest.approx(answer["outputs"], abs=1e-4)


def test_a_card_has_the_facts_and_users_text_stays_text(project, tiny):
    base, title = shutil.copytree(tiny("llama"), project.folder / "base"), "<b>a</b> | [b](c) ```"
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: lute-1.0\nbase_model: maker/first\n---\n")
    settings = {"model": base, "lora": "none", "data.validation": 0.2, "data.system_prompt": "````\n# a"}
    first = project.train(settings, "first")
    shutil.rmtree(base)
    run = project.train({"model": first, "name": title, "data.validation": 0.2})
    folder, summary = project.export(run, "merged"), reference.summary(run)
    card = ModelCard.load(folder / "README.md")
    assert (card.data.base_model, card.data.license, card.data.license_name) == ("maker/first", "other", "lute-1.0")
    assert card.data.co2_eq_emissions["emissions"] == pytest.approx(summary["emissions"]["co2_grams"], abs=1e-4)
    for fact in [f"{summary['validation']['loss']:.4f}", "rows.jsonl", "| lora.rank | 16 |", "{prompt}<|im_end|>"]:
        assert fact in card.text
    assert r"# \<b\>a\</b\> \| \[b\](c) \`\`\`" in card.text and "`````text" in card.text
    recipe = yaml.safe_load((folder / "recipe.yaml").read_text())
    assert (recipe["model"], recipe["data"]["train"]) == ("first", "rows.jsonl") and str(run.parent) not in card.text


STARTS = {
    "lora": {},
    "quantised": {"quantization": "nf4", "lora.dora": True, "lora.unfreeze": ["layers.1.mlp"]},
    "frozen": {"lora": "none", "training.freeze": ["embed"]},
    "fresh": {"pretrained": False, "training.freeze": ["layers.0."]},
}


@pytest.mark.parametrize("name", [*STARTS, "added tokens", "new", "labels", "seq2seq", "from an adapter"])
def test_a_checkpoint_exports_as_the_run_would_have_at_that_step(project, tiny, name):
    settings = settings_for(project, tiny, name) if name in TASKS else STARTS.get(name)
    settings = {"model": project.train({}, "first"), **STARTS["frozen"]} if settings is None else settings
    settings |= {"training.schedule": "constant", "training.warmup_steps": 0, "training.checkpoint_every": 3}
    short, long = (
        project.train(settings | {"training.steps": 3}, "short"),
        project.train(settings | {"training.keep_checkpoints": 2}),
    )
    shutil.rmtree(long / "model")
    (project.folder / "rows.jsonl").unlink()
    for kind in ["merged", "adapter"][: 1 + (short / "model/adapter_config.json").exists()]:
        found, expected = project.export(long / "checkpoints/step-000003", kind), project.export(short, kind)
        assert sorted(path.name for path in found.iterdir()) == sorted(path.name for path in expected.iterdir())
        for path in set(expected.iterdir()) - {expected / "README.md", expected / "recipe.yaml"}:
            assert (found / path.name).read_bytes() == path.read_bytes(), path.name
    done = driver.run("export", long, "--format=merged", "--step=4", "-o", project.folder / "out")
    assert done.returncode == 2 and "checkpoints of step 3, 6" in done.stderr


def test_a_run_without_a_format_folder_exports_its_checkpoints_too(project):
    run = project.train()
    shutil.rmtree(run / "format")
    weights = [project.export(run, "merged", *options) / "model.safetensors" for options in ([], ["--step=6"])]
    assert weights[0].read_bytes() == weights[1].read_bytes()


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_predictions_and_logs(project):
    project.write_rows([{"prompt": f'a,"{row}"\nb', "answer": f"=SUM({row})"} for row in range(10)])
    run = project.train({"data.validation": 0.3, "evaluation.every": 3})
    folder, expected = project.export(run, "predictions"), driver.read_lines(run / "predictions.jsonl")
    assert driver.read_lines(folder / "predictions.jsonl") == expected
    assert [(row["input"], row["target"], float(row["loss"])) for row in table(folder / "predictions.csv")] == [
        (row["input"], "'" + row["target"], row["loss"]) for row in expected
    ]
    folder = project.export(run, "logs")
    metrics = table(folder / "metrics.csv")
    assert [float(row["loss"]) for row in metrics] == reference.losses(run)
    assert [row["step"] for row in metrics if row["validation_loss"]] == ["3", "6"]
    assert (
        "validation at step 6" in (folder / "log.txt").read_text()
        and "task: chat" in (folder / "recipe.yaml").read_text()
    )
    assert json.loads((folder / "summary.json").read_text()) == reference.summary(run)
