"""A generated script does the training that Luthier does."""

import contextlib
import json
import runpy
import shutil

import nbclient
import nbformat
import pytest
from accelerate.state import AcceleratorState

import driver
import reference
from random_translators import translations
from rows import HEADS, judged, pairs
from test_pretraining import SHAPE, TEXT

COMMON = {"training.steps": 10, "training.micro_batch_size": 3, "training.epsilon": 1e-5, "data.validation": 0.3}
TEXT_METRICS = {"evaluation.metrics": ["bleu", "chrf", "exact_match", "perplexity"]}
ODD_NAME = 'a\'b"c\\ """ {SETTINGS}\n# %% x\n%time print(1)'
TRANSLATING = {"task": "seq2seq", "data.source_language": "en", "data.target_language": "de", "training.dropout": 0}
# Each with its tiny model, its rows and its settings.
CASES = {
    "chat": ("llama", None, {**TEXT_METRICS, "lora.dora": True, "evaluation.stop": [ODD_NAME], "training.seed": 5}),
    "chat, whole": (
        "gpt2",
        None,
        {"lora": "none", "training.freeze": ["embed"], "training.learning_rates": {"mlp": 1e-3, "layer": 2e-3}}
        | {"training.loss": "row_mean", "training.optimizer": "rmsprop", "training.weight_decay": 0.1}
        | {"training.keep": "best", "evaluation.every": 2, "training.drop_last": True, "training.recompute": True},
    ),
    "text": ("qwen3", [{"text": TEXT[:900]}], {"task": "text", "data.max_length": 32, "lora.unfreeze": ["norm"]}),
    "new": (
        None,
        [{"text": TEXT[:300]}],
        {"task": "text", "model": SHAPE | {"bias": False}, "training.warmup_steps": 2, "training.decay_steps": 8}
        | {"training.min_learning_rate": 1e-4},
    ),
    "dpo": ("llama", pairs(20), {"task": "preference", "preference.likelihood_weight": 0.2}),
    "kto": ("llama", pairs(20), {"task": "preference", "training.loss": "kto_pair"}),
    "orpo": ("llama", pairs(20), {"task": "preference", "training.loss": "orpo", "training.schedule": "polynomial"}),
    "t5": ("t5", translations(20), {**TRANSLATING, "evaluation.beams": 2}),
    "mbart": ("mbart", translations(20), {**TRANSLATING, "lora": {"rank": 4}}),
    "fresh": ("m2m_100", translations(20), {**TRANSLATING, "pretrained": False}),
    "words": ("gpt2", judged(30), HEADS["words"]),
    "several": ("llama", judged(30), HEADS["several"] | {"lora": "none"}),
    "numbers": ("llama", judged(30), HEADS["numbers"]),
}


def export(source, path, *options, kind="script"):
    return driver.results("export", source, "--format", kind, "--output", path, *options)[0]


def run_script(path):
    AcceleratorState._reset_state(True)
    with contextlib.chdir(path.parent):
        runpy.run_path(str(path), run_name="__main__")


def assert_same_as(run, folder):
    results = json.loads((folder / "train_output/results.json").read_text())
    assert results["losses"] == pytest.approx(reference.losses(run), rel=1e-3) and len(results["losses"]) == 10
    assert results["validation"] == pytest.approx(reference.summary(run)["validation"], rel=2e-3, abs=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_script_repeats_its_run(project, tiny, case):
    model, rows, settings = CASES[case]
    if rows:
        project.write_rows(rows)
    run = project.train({"model": model and tiny(model), **COMMON, **settings})
    assert case == "new" or export(run, project.folder / "first.py")["differences"] == []
    export(run, project.folder / "out/train.py")
    run_script(shutil.move(project.folder / "out", project.folder / "moved") / "train.py")
    assert_same_as(run, project.folder / "moved")
    assert (project.folder / "moved/train_output/model.safetensors").exists()


def test_a_notebook_from_a_recipe_goes_on_from_an_adapter(project):
    start = project.train({}, "start")
    project.write_rows(pairs(20))
    settings = COMMON | {"task": "preference", "model": start, "evaluation.stop": [ODD_NAME]}
    export(project.recipe, path := project.folder / "train.ipynb", *driver.assignments(settings), kind="notebook")
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": project.folder}}).execute()
    assert_same_as(project.train(settings), project.folder)


def test_random_settings_run_and_are_named_and_nothing_is_overwritten(project):
    settings = {"training.dropout": 0.1, "augmentation": {"neftune": 5, "token_mask": 0.1, "skip_parent": 0.5}}
    settings |= {"data.added_tokens": ["the maple"], "quantization": "nf4"}
    written = export(project.recipe, path := project.folder / "train.py", *driver.assignments(settings))
    assert len(written["differences"]) == 4 and all(line in path.read_text() for line in written["differences"])
    run_script(path)
    losses = json.loads((project.folder / "train_output/results.json").read_text())["losses"]
    assert losses == pytest.approx(reference.losses(project.train(settings)), rel=0.1)
    done = driver.run("export", project.recipe, "--format=script", "--output", path)
    assert done.returncode == 2 and "already exists" in done.stderr
