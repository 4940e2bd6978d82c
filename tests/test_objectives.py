"""Each loss against PyTorch on the same model, and each metric against scikit-learn."""

import copy
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import AutoPeftModelForSequenceClassification
from scipy import stats
from sklearn import metrics
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import driver
import reference
from random_models import ARCHITECTURES, make_model, make_tokenizer
from rows import HEADS, judged, pairs

RATE = 0.01
# Plain descent, in passes of up to three of a step's four rows.
DESCENT = {
    "lora": "none",
    "training": {"steps": 4, "batch_size": 4, "micro_batch_size": 3, "shuffle": False, "precision": "fp32"}
    | {"optimizer": "sgd", "momentum": 0, "learning_rate": RATE, "schedule": "constant", "gradient_clip": 1},
}


def assert_same_descent(run, model, loss_of):
    """`loss_of(step)` gives the loss, and any scores that the step's event must have."""
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step, event in enumerate(driver.events(run, "step")):
        loss, scores = loss_of(step)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        assert (event["loss"], event["gradient_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-3)
        assert {name: event["scores"][name] for name in scores} == pytest.approx(scores, abs=2e-3)
        optimizer.step()
        optimizer.zero_grad()
    assert step == 3


def log_probabilities(model, rows):
    """Each row's sum over its labelled tokens, and their number."""
    counts = torch.tensor([sum(label != -100 for label in row["labels"]) for row in rows])
    return -torch.stack([reference.loss(model, [row]) for row in rows]) * counts, counts


def odds(log_probability):
    return log_probability - torch.log1p(-log_probability.exp())


def kto(chosen, rejected, beta):
    wanted, unwanted = chosen - rejected.mean().clamp(min=0), chosen.mean().clamp(min=0) - rejected
    return 1 - torch.sigmoid(beta * torch.cat([wanted, unwanted]))


# Whether it has a reference, takes the mean over tokens, and adds the chosen answers' loss; and the loss itself.
PREFERENCE = {
    "dpo": (True, False, False, lambda c, r, beta: -F.logsigmoid(beta * (c - r))),
    "hinge": (True, False, False, lambda c, r, beta: torch.relu(1 - beta * (c - r))),
    "ipo": (True, True, False, lambda c, r, beta: (c - r - 1 / (2 * beta)) ** 2),
    "kto_pair": (True, False, False, kto),
    "cpo": (False, False, True, lambda c, r, beta: -F.logsigmoid(beta * (c - r))),
    "simpo": (False, True, False, lambda c, r, beta: -F.logsigmoid(beta * (c - r) - 0.5)),
    "orpo": (False, True, True, lambda c, r, beta: -beta * F.logsigmoid(odds(c) - odds(r))),
}


@pytest.mark.parametrize(("name", "architecture"), list(zip(PREFERENCE, ["gemma2", *ARCHITECTURES], strict=False)))
def test_preference_losses(project, tiny, name, architecture):
    project.write_rows(pairs(8))
    settings = {**DESCENT, "task": "preference", "model": tiny(architecture)}
    settings |= {"training.loss": name, "preference.beta": 0.3}
    run, rows = project.train(settings), project.tokens(settings)
    model = reference.load(tiny(architecture))
    start, (has_reference, is_mean, has_likelihood, formula) = copy.deepcopy(model), PREFERENCE[name]

    def loss_of(step):
        sides = []
        for side in ("rejected", "chosen"):
            batch = [row for row in rows if row["side"] == side][step % 2 * 4 :][:4]
            sums, counts = log_probabilities(model, batch)
            gains = sums - (log_probabilities(start, batch)[0].detach() if has_reference else 0)
            sides.append(gains / counts if is_mean else gains)
        rejected, chosen = sides
        loss = formula(chosen, rejected, 0.3).mean() - has_likelihood * sums.sum() / counts.sum()
        return loss, {"chosen_reward": 0.3 * chosen.mean().item(), "margin": 0.3 * (chosen - rejected).mean().item()}

    assert_same_descent(run, model, loss_of)


def test_the_reference_is_the_earlier_run_and_is_computed_once(project):
    """Known fault 11."""
    tuned = project.train({"lora.rank": 3, "training.learning_rate": 0.02}, "sft")
    project.write_rows(pairs(40))
    settings = {"task": "preference", "model": tuned, "data.validation": 0.2, "training.steps": 40}
    run = project.train({**settings, "lora.dropout": 0, "evaluation.before_training": True})
    summary = reference.summary(run)
    assert summary["first_loss"] == pytest.approx(math.log(2), abs=1e-12)
    assert driver.events(run, "evaluated")[0]["scores"]["margin"] == 0
    assert summary["validation"]["accuracy"] > 0.8 and summary["validation"]["margin"] > 0
    assert [note["message"][:16] for note in driver.events(run, "note")].count("scored 40 pairs ") == 1
    assert driver.results("evaluate", run)[0]["validation"].keys() == {"perplexity"}
    assert driver.results("evaluate", run, "--set=training.loss=simpo")[0]["validation"]["accuracy"] > 0
    chats = project.write_rows([{"prompt": "yes", "answer": "no"}], "chats.jsonl")
    assert driver.results("evaluate", run, "--data", chats, "--set=task=chat")[0]["validation"]["loss"] > 0
    assert json.loads((run / "model/adapter_config.json").read_text())["r"] == 3
    assert "the starting adapter has 3" in project.attempt({**settings, "lora.rank": 4}, "other").stderr


@pytest.mark.parametrize("loss", ["token_mean", "row_mean"])
def test_text_and_the_two_means(project, tiny, loss):
    project.write_rows(judged(8))
    settings = {**DESCENT, "task": "text", "data.columns.text": "text", "training.loss": loss}
    run, rows, model = project.train(settings), project.tokens(settings), reference.load(tiny("llama"))

    def loss_of(step):
        sums, counts = log_probabilities(model, rows[step % 2 * 4 :][:4])
        return -((sums / counts).mean() if loss == "row_mean" else sums.sum() / counts.sum()), {}

    assert_same_descent(run, model, loss_of)


def targets(kind, rows):
    if kind in ("words", "binary"):
        names = ["loud", "mixed", "soft"] if kind == "words" else ["0", "1"]
        return torch.tensor([names.index(row["target"][0]) for row in rows])
    if kind == "several":
        return torch.tensor([[float(name in row["target"]) for name in ("a", "no", "ring")] for row in rows])
    return torch.tensor([row["target"] for row in rows])


LOSSES = {"several": F.binary_cross_entropy_with_logits, "number": F.mse_loss, "numbers": F.l1_loss}


@pytest.mark.parametrize("kind", HEADS)
def test_head_losses(project, tiny, kind):
    project.write_rows(judged(8))
    settings = {**DESCENT, **HEADS[kind]}
    run, rows = project.train(settings), project.tokens(settings)
    count = len(json.loads((run / "model/config.json").read_text())["id2label"])
    model = AutoModelForSequenceClassification.from_pretrained(tiny("llama"), num_labels=count).eval()
    model.score.weight.data.zero_()

    def loss_of(step):
        batch = rows[step % 2 * 4 :][:4]
        outputs = torch.cat([model(torch.tensor([row["input_ids"]])).logits for row in batch])
        return LOSSES.get(kind, F.cross_entropy)(outputs, targets(kind, batch)), {}

    assert_same_descent(run, model, loss_of)


def expected_scores(kind, due, outputs):
    if kind.startswith("number"):
        columns = list(zip(due.T, outputs.T, strict=True))
        return {
            "mse": metrics.mean_squared_error(due, outputs),
            "mae": metrics.mean_absolute_error(due, outputs),
            "pearson": np.mean([stats.pearsonr(*pair).statistic for pair in columns]),
            "spearman": np.mean([stats.spearmanr(*pair).statistic for pair in columns]),
        }, None
    if kind == "several":
        decided, accuracy = outputs > 0.5, 1 - metrics.hamming_loss(due, outputs > 0.5)
        log_loss, confusion = metrics.log_loss(due.ravel(), outputs.ravel()), metrics.multilabel_confusion_matrix
    else:
        decided, accuracy = outputs.argmax(1), metrics.accuracy_score(due, outputs.argmax(1))
        log_loss, confusion = metrics.log_loss(due, outputs), metrics.confusion_matrix
    auc = metrics.roc_auc_score(due, outputs[:, 1] if kind == "binary" else outputs, multi_class="ovr")
    f1 = metrics.f1_score(due, decided, average="macro")
    return {"accuracy": accuracy, "f1": f1, "auc": auc, "log_loss": log_loss}, confusion(due, decided).tolist()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("architecture", "kind"), list(zip(ARCHITECTURES, [*HEADS, *HEADS], strict=False)))
def test_a_head_travels_with_its_export_and_scores_as_scikit_learn_does(project, tiny, architecture, kind):
    """Known faults 13 and 20: the pad token is the EOS, which some texts hold."""
    data = [row | {"text": row["text"].replace(" the ", "<|im_end|>")} for row in judged(80)]
    project.write_rows(data)
    lora = "none" if architecture in ("mistral", "gpt_neox") else {"rank": 4}
    settings = {"model": tiny(architecture), "lora": lora, "data.validation": 0.4, "training.steps": 20, **HEADS[kind]}
    run = project.train(settings)
    rows = [row for row in project.tokens(settings) if row["split"] == "validation"]
    predictions = driver.read_lines(run / "predictions.jsonl")
    outputs = np.array([prediction["outputs"] for prediction in predictions])
    scores, confusion = expected_scores(kind, targets(kind, rows).numpy(), outputs)
    assert {name: reference.summary(run)["validation"][name] for name in scores} == pytest.approx(scores, rel=1e-5)
    assert confusion is None or json.loads((run / "confusion.json").read_text())["counts"] == confusion

    folder = project.export(run, "merged")
    merged, report = AutoModelForSequenceClassification.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values())
    texts = [[data[row["line"] - 1][key] for row in rows] for key in ["text", "other"][: 1 + (kind == "binary")]]
    batch = AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
    assert [ids[mask == 1].tolist() for ids, mask in zip(batch.input_ids, batch.attention_mask, strict=True)] == [
        row["input_ids"] for row in rows
    ]
    models = [merged]
    if lora != "none":
        options = {"num_labels": outputs.shape[1], "pad_token_id": merged.config.pad_token_id}
        adapter = project.export(run, "adapter")
        models += [
            AutoPeftModelForSequenceClassification.from_pretrained(adapter, **options, attn_implementation="eager")
        ]
    for model in models:
        logits = model.eval()(**batch).logits.detach()
        activated = (
            logits if kind.startswith("number") else logits.sigmoid() if kind == "several" else logits.softmax(1)
        )
        reference.assert_close(activated, torch.tensor(outputs, dtype=torch.float32))
    if kind == "words":
        assert [merged.config.id2label[index] for index in outputs.argmax(1)] == [p["prediction"] for p in predictions]
        [answer] = driver.results("chat", folder, "--prompt", texts[0][0], "--precision=fp32")
        assert answer["text"] == predictions[0]["prediction"]


def test_a_classifier_s_export_adds_the_start_token_that_training_did(project):
    tokenizer = make_tokenizer(None, "</s>", (), sentencepiece=True)
    project.write_rows(judged(8))
    settings = {"model": make_model(project.folder / "base", tokenizer=tokenizer), **HEADS["binary"]}
    exported = AutoTokenizer.from_pretrained(project.export(project.train(settings), "merged"))
    for row, tokens in zip(judged(8), project.tokens(settings), strict=True):
        assert exported(row["text"], row["other"]).input_ids == tokens["input_ids"] and tokens["input_ids"][0] == 0


def test_a_pair_keeps_its_divider_where_answers_end_with_another_token(project):
    project.write_rows(judged(20))
    model = make_model(project.folder / "base", tokenizer=make_tokenizer(eos="</s>"))
    run = project.train({"model": model, "data.validation": 0.3, **HEADS["binary"]})
    assert driver.results("evaluate", run)[0]["validation"] == pytest.approx(
        reference.summary(run)["validation"], rel=1e-4
    )


def test_lists_of_flags_are_labels_and_scores_go_by_name(project):
    project.write_rows([row | {"flags": [row["a"], row["no"], row["ring"]]} for row in judged(20)])
    flagged = {"task": "classification", "data.columns": {"text": "text", "label": "flags"}}
    runs = [project.train(flagged | {"data.labels": ["a", "no", "ring"]}), project.train(HEADS["several"], "columns")]
    assert reference.weight_bytes(runs[0]) == reference.weight_bytes(runs[1])
    assert "3 labels, with their rows: " in driver.events(runs[1], "note")[0]["message"]
    scored = project.train(HEADS["numbers"] | {"data.validation": 0.3}, "scored")
    assert driver.results("chat", scored, "--prompt=yes")[0]["outputs"].keys() == {"size", "no"}
    assert "order of the outputs" in driver.run("evaluate", scored, "--set=data.columns.score=[no, size]").stderr


def test_large_scores_are_learned_by_default(project):
    project.write_rows([{"text": row["text"], "score": 1e5 * (1 + row["size"])} for row in judged(60)])
    run = project.train({"task": "regression", "data.validation": 0.2, "training.steps": 150})
    assert reference.summary(run)["validation"]["mae"] < 0.5 * reference.summary(run)["first_loss"] ** 0.5


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        (["a", "A", "b"], {}, "`A` (rows.jsonl:2) and `a` (rows.jsonl:1) differ only in letter case"),
        (["a", "a"], {}, "every row has the label `a`"),
        (["a", "b", "a, b"], {}, "rows.jsonl:3: `a, b` may be several labels"),
        ([[0, 0, 1], [1, 0]], {}, "rows.jsonl:1: a label comes twice"),
        ([[0, 1], [1, 0]], {"data.labels": ["a"]}, "give 2 names"),
        (["a", "b"], {"lora": "none", "training.freeze": ["head"]}, "must be trained"),
        (["a", "b", "c"], {"data.labels": ["a", "b"]}, "rows.jsonl:3: the label `c` is not in data.labels"),
        (["a", ["a", "b"]], {"training.loss": "cross_entropy"}, "rows.jsonl:2: `cross_entropy` needs one label"),
        ([1, [1, 2]], {"task": "regression"}, "it has 2 scores, and earlier rows have 1"),
        (["a", "b"], {"training.epochs": 0, "data.validation": 0.5}, "the model has no head"),
    ],
)
def test_labels_that_cannot_work_are_refused(project, labels, settings, message):
    project.write_rows([{"text": f"yes {index}", "label": label} for index, label in enumerate(labels)])
    done = project.attempt({"task": "classification", **settings})
    assert done.returncode == 2 and message in done.stderr and not (project.folder / "run").exists()
