"""H2O LLM Studio's experiments, as finished runs."""

import pytest
import torch
from transformers import AutoTokenizer

import driver
import reference
from h2o_run import make_run
from reference import assert_close
from rows import judged

IDS = list(range(3, 50))


def imported(project):
    driver.results("import-run", project.folder / "h2o", "--output", project.folder / "imported")
    return project.folder / "imported"


@pytest.mark.parametrize(
    "options",
    [{}, {"lora": False}, {"dtype": "int4"}, {"dtype": "int8"}, {"training": {"use_dora": True}, "added": 3}],
    ids=str,
)
@torch.no_grad()
def test_an_import_chats_exports_and_trains_on_as_the_model_that_h2o_saved(project, tiny, options):
    model = make_run(project.folder / "h2o", tiny("llama"), **options)
    assert "luthier import-run" in driver.run("chat", project.folder / "h2o", "--prompt=a").stderr
    run = imported(project)
    merged = project.export(run, "merged")
    assert_close(reference.logits(reference.load(merged), [IDS]), model(IDS), 2e-4)

    tokenizer = AutoTokenizer.from_pretrained(merged)
    ids = tokenizer("<|prompt|>the neck<|im_end|><|answer|>").input_ids
    [answer] = driver.results("chat", run, "--prompt=the neck", "--max-new-tokens=1")
    assert answer["prompt_tokens"] == len(ids) and (max(ids) >= len(tokenizer) - 3) == ("added" in options)
    assert answer["text"] == tokenizer.decode(model(ids)[-1].argmax()).rstrip("\ufffd")

    settings = {"model": run, "data.validation": 0.25, "evaluation.before_training": True}
    further, rows = project.train(settings), [row for row in project.tokens(settings) if row["split"] != "train"]
    before, *_, after = (event["scores"]["loss"] for event in driver.events(further, "evaluated"))
    assert before == pytest.approx(reference.loss(model.backbone, rows).item(), rel=1e-4) and after < before


@pytest.mark.parametrize(
    ("head", "outputs", "columns", "loss", "lora"),
    [
        ("classification", 1, ["no"], "BinaryCrossEntropyLoss", True),
        ("classification", 3, ["no"], "CrossEntropyLoss", False),
        ("classification", 2, ["no", "a"], "BinaryCrossEntropyLoss", True),
        ("regression", 1, ["size"], "MSELoss", True),
    ],
)
@torch.no_grad()
def test_a_head_on_the_logits_predicts_the_same(project, tiny, head, outputs, columns, loss, lora):
    dataset, training = {"prompt_column": ["text"], "answer_column": columns}, {"loss_function": loss}
    model = make_run(project.folder / "h2o", tiny("qwen2"), lora, "float32", head, outputs, dataset, training)
    run = imported(project)
    logits = model(AutoTokenizer.from_pretrained(tiny("qwen2"))("the neck bends").input_ids)
    expected = {"BinaryCrossEntropyLoss": logits.sigmoid(), "CrossEntropyLoss": logits.softmax(-1)}.get(loss, logits)
    for source in (run, project.export(run, "merged")):
        found = driver.results("chat", source, "--prompt=the neck bends")[0]["outputs"]
        labels = columns if len(columns) == outputs > 1 or head == "regression" else "012"[outputs == 1 :][:outputs]
        assert [found[label] for label in labels] == pytest.approx(expected.tolist(), abs=1e-4)
    rows = project.write_rows(judged(12))
    assert driver.results("evaluate", run, "--data", rows)[0]["validation"]["loss"] > 0


@torch.no_grad()
def test_an_adapter_on_pythia_s_last_layer_is_kept(project, tiny):
    model = make_run(project.folder / "h2o", tiny("gpt_neox"))
    merged = reference.load(project.export(imported(project), "merged"))
    assert_close(reference.logits(merged, [IDS]), model(IDS), 2e-4)


def test_a_config_that_does_not_fit_its_checkpoint_is_refused(project, tiny):
    make_run(project.folder / "h2o", tiny("llama"), training={"lora_r": 8})
    for options, message in [([], "not the one that its cfg.yaml"), (["--backbone", tiny("gpt2")], "not those of")]:
        done = driver.run("import-run", project.folder / "h2o", "--output", project.folder / "out", *options)
        assert done.returncode == 2 and message in done.stderr and not list(project.folder.glob("*out*"))
