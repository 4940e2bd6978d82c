"""Generated answers, their metrics, the judge, sweeps and trackers."""

import os
import subprocess
import sys

import httpx
import pytest
import sacrebleu
import torch
from rouge_score.rouge_scorer import RougeScorer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

import driver
import reference
from cluster import free_port, until
from fake_judge import KEY
from random_models import conversations


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"num_beams": 2, "repetition_penalty": 1.4, "min_new_tokens": 5},
        {"repetition_penalty": 1.4, "min_new_tokens": 9},
    ],
)
def test_batched_generation_matches_transformers(project, options):
    project.write_rows(conversations(80, most_words=5, most_turns=1))
    run = project.train({"lora": "none", "training.steps": 60})
    settings = {f"evaluation.{key.removeprefix('num_')}": value for key, value in options.items()}
    settings |= {"evaluation.max_new_tokens": 12, "data.validation_limit": 12}
    output = project.folder / "scores"
    driver.results(
        "evaluate", run, "--data", project.folder / "rows.jsonl", "-o", output, *driver.assignments(settings)
    )
    model, tokenizer = reference.load(run / "model"), AutoTokenizer.from_pretrained(run / "model")
    predictions = driver.read_lines(output / "predictions.jsonl")
    for prediction in predictions:
        prompt = torch.tensor([tokenizer(prediction["input"]).input_ids])
        answer = model.generate(prompt, max_new_tokens=12, do_sample=False, **options)[0, prompt.shape[1] :]
        assert prediction["prediction"] == tokenizer.decode(answer, skip_special_tokens=True).rstrip("\ufffd")
    assert len(predictions) == 12 and not (output / "model").exists()


def test_a_time_limit_and_sampled_beams(tiny):
    with driver.session(tiny("llama")) as engine:
        assert engine.answer("yes", max_seconds=1e-9, min_new_tokens=50)["tokens"] == 1
        texts = [
            engine.answer("yes", beams=2, temperature=1, max_new_tokens=9, seed=seed)["text"] for seed in (1, 1, 2)
        ]
    assert texts[0] == texts[1] != texts[2]


def test_text_metrics_match_sacrebleu_and_rouge_score(project):
    answers = ["It's 3.5-4, (a&amp;b) yes.", "the maple neck bends, the neck holds!", "no", 'A "loud" string - rings']
    rows = [{"prompt": f"fret {n}", "answer": answers[n % 4]} for n in range(8)]
    project.write_rows(rows)
    run = project.train({"lora": "none", "training.steps": 150, "training.learning_rate": 0.01})
    changed = [
        row | {"answer": f"{row['answer']} {answers[n % 3]}" if n > 1 else row["answer"]} for n, row in enumerate(rows)
    ]
    options = ["--metrics=bleu,chrf,rouge1,rouge2,rouge_l,exact_match", "--set=evaluation.max_new_tokens=60"]
    output = project.folder / "scores"
    [summary] = driver.results(
        "evaluate", run, "--data", project.write_rows(changed, "other.jsonl"), "-o", output, *options
    )
    predictions, scorer = driver.read_lines(output / "predictions.jsonl"), RougeScorer(["rouge1", "rouge2", "rougeL"])
    found, due = ([prediction[key].strip() for prediction in predictions] for key in ("prediction", "target"))
    for prediction, answer, target in zip(predictions, found, due, strict=True):
        expected = {name.replace("L", "_l"): score.fmeasure for name, score in scorer.score(target, answer).items()}
        expected["bleu"] = sacrebleu.sentence_bleu(answer, [target]).score
        expected |= {"chrf": sacrebleu.sentence_chrf(answer, [target]).score, "exact_match": answer == target}
        assert {name: prediction[name] for name in expected} == pytest.approx(
            expected | {"exact_match": float(answer == target)}
        )
    scores = summary["validation"]
    assert 10 < scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(found, [due]).score)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(found, [due]).score)
    assert scores["rouge_l"] == pytest.approx(sum(prediction["rouge_l"] for prediction in predictions) / 8)


def test_a_failed_judgement_is_reported_and_never_scored(project, judge):
    moods = ["calm", "busy", "mute", "refuse"]
    held = project.write_rows(
        [{"prompt": f"yes {mood}", "answer": "no", "topic": "lutes"} for mood in moods], "held.jsonl"
    )
    settings = {
        "data.validation": held,
        "evaluation.judge": {"model": "big", "template": "{topic}: {prompt} {prediction}"},
    }
    run = project.train(settings, env=judge.env)
    assert {key: reference.summary(run)["validation"][key] for key in ("judge", "judge_failures")} == {
        "judge": 0.75,
        "judge_failures": 2,
    }
    calm, busy, mute, refused = driver.read_lines(run / "predictions.jsonl")
    assert (calm["judge"], calm["explanation"], busy["judge"]) == (0.75, "fair", 0.75)
    assert "judge" not in mute and "no score" in mute["judge_error"] and "400" in refused["judge_error"]
    assert any(prompt.startswith(f"lutes: yes calm {calm['prediction']}") for prompt in judge.prompts)
    assert "no score for 2 of 4" in driver.events(run, "warning")[-1]["message"]
    assert not any(KEY.encode() in file.read_bytes() for file in run.rglob("*") if file.is_file())

    for change, env, message in [
        ({"evaluation.judge.template": "rag"}, judge.env, "line 1 has no column `question`"),
        ({}, {"OPENAI_API_KEY": "", "OPENAI_BASE_URL": "", "OPENAI_API_BASE": ""}, "needs OPENAI_API_KEY"),
    ]:
        done = project.attempt(settings | change, "refused", env=env)
        assert done.returncode == 2 and message in done.stderr


def test_a_sweep_ranks_its_runs_and_repeats_none(project):
    arguments = ["sweep", project.recipe, "-o", project.folder / "sweep", "--set=data.validation=0.2"]
    arguments += ["--vary=lora.rank=[2, 4]", "--metric=perplexity"]
    runs = driver.results(*arguments, "--vary=training.learning_rate=[1e-6, 1e-2]")
    assert [run["values"]["training.learning_rate"] for run in runs] == [1e-2, 1e-2, 1e-6, 1e-6]
    assert [run["score"] for run in runs] == sorted(
        reference.summary(folder)["validation"]["perplexity"] for folder in (project.folder / "sweep").iterdir()
    )
    wider = driver.run(*arguments, "--vary=training.learning_rate=[1e-2, 1e30]")
    assert (wider.returncode, wider.stderr.count("already finished"), wider.stdout.count("failed")) == (0, 2, 2)
    assert driver.run(*arguments, "--vary=training.lr=[1]").returncode == 2


def test_tensorboard_and_weights_and_biases_get_every_step(project):
    run = project.train({"tracking.tensorboard": True, "data.validation": 0.2})
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    steps = driver.events(run, "step")
    assert [point.value for point in board.Scalars("train/loss")] == pytest.approx([step["loss"] for step in steps])
    assert [point.step for point in board.Scalars("validation/perplexity")] == [4, 6]

    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(project.folder)}
    command = [sys.executable, driver.ROOT / "examples/wandb_follow.py", run, "--project=lutes"]
    subprocess.run(command, env=os.environ | env, cwd=project.folder, check=True)
    [record] = project.folder.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(step["loss"]).encode() in record.read_bytes() for step in steps)


def test_mlflow_gets_the_run_and_its_absence_fails_nothing(project):
    address = f"http://127.0.0.1:{(port := free_port())}"
    env = {
        "MLFLOW_TRACKING_URI": address,
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    settings = {"tracking.mlflow": "luthier's runs", "data.validation": 0.2}
    for name, place in [("alone", address), ("misled", "file:///mlruns")]:
        done = project.attempt(settings, name, env=env | {"MLFLOW_TRACKING_URI": place})
        assert done.returncode == 0 and "MLflow" in done.stderr

    command = [
        "mlflow",
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
        "--backend-store-uri=sqlite:///m.db",
    ]
    with subprocess.Popen(command, cwd=project.folder, env=os.environ | env, start_new_session=True) as server:
        try:
            until(lambda: httpx.get(f"{address}/health"))
            run, *_ = [project.train(settings, name, env=env) for name in ("run", "second", "run")]
            api = httpx.Client(base_url=f"{address}/api/2.0/mlflow")
            found = api.get("experiments/get-by-name", params={"experiment_name": "luthier's runs"}).json()
            runs = api.post("runs/search", json={"experiment_ids": [found["experiment"]["experiment_id"]]}).json()[
                "runs"
            ]
            assert [(run["info"]["run_name"], run["info"]["status"]) for run in runs] == [
                ("second", "FINISHED"),
                ("run", "FINISHED"),
            ]
            assert {"key": "training.batch_size", "value": "4"} in runs[1]["data"]["params"]
            history = api.get(
                "metrics/get-history",
                params={"run_id": runs[1]["info"]["run_id"], "metric_key": "loss", "max_results": 99},
            )
            assert [point["value"] for point in history.json()["metrics"]] == [
                step["loss"] for step in driver.events(run, "step")
            ]
        finally:
            os.killpg(server.pid, 15)
