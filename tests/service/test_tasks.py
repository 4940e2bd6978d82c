"""Every task, evaluations, sweeps and the judge, on the platform."""

import json
import math
import shutil

import pytest

import driver
import reference
from fake_judge import KEY
from random_translators import translations
from rows import HEADS, judged, pairs
from runs import Runs
from test_pretraining import SHAPE, write_nanogpt
from test_scripts import COMMON, TRANSLATING, assert_same_as, run_script


def test_a_chain_of_experiments_matches_local_runs_and_outlasts_its_ancestors(runs, api, project):
    whole, local = runs.finish({"lora": "none"}), project.train({"lora": "none"}, "whole")
    tuned, local = runs.finish({"model": whole}), project.train({"model": local}, "tuned")
    project.write_rows(pairs(18))
    settings = {"task": "preference", "data.validation": 0.2, "tracking.tensorboard": True}
    [check] = api.cli(*runs.arguments(settings | {"model": tuned}, "--check"))
    assert check["errors"] == [] and len(check["rows"]) == 5
    preferred = runs.submit(settings | {"model": tuned})
    api.cli("experiments", "delete", whole, tuned)
    local = project.train(settings | {"model": local}, "preferred")
    assert runs.assert_same_as(preferred, local)["summary"]["first_loss"] == pytest.approx(math.log(2))
    assert {"margin", "validation_accuracy"} < {
        series["name"] for series in api.items(f"experiments/{preferred}/metrics")
    }

    for command in (["clone", preferred], ["extend", preferred, "--steps=2"], ["clone", preferred, "--weights"]):
        assert api.cli("experiments", *command, "--wait")[0]["summary"]["first_loss"] == pytest.approx(math.log(2))
    api.cli("experiments", "download", preferred, "--output", fetched := project.folder / "fetched")
    assert list((fetched / "tensorboard").iterdir())
    ours, theirs = (project.export(run, "merged") / "model.safetensors" for run in (fetched, local))
    assert ours.read_bytes() == theirs.read_bytes()
    assert json.loads((project.export(fetched, "adapter") / "adapter_config.json").read_text())[
        "base_model_name_or_path"
    ] == str(fetched / "base")
    assert "no experiment" in api.attempt(*runs.arguments(settings | {"model": whole})).stderr


@pytest.mark.parametrize("kind", ["several", "numbers"])
def test_heads_train_and_are_scored_as_they_are_locally(runs, api, project, kind):
    project.write_rows(judged(30))
    settings = {**HEADS[kind], "data.validation": 0.3, "quantization": "nf4"}
    assert api.cli(*runs.arguments(settings, "--check"))[0]["errors"] == []
    experiment, local = runs.submit(settings), project.train(settings)
    runs.assert_same_as(experiment, local)
    assert api.items(f"experiments/{experiment}/predictions") == driver.read_lines(local / "predictions.jsonl")
    other = project.write_rows(judged(50)[30:], "other.jsonl")
    for data in ([], ["--data", other]):
        [scored], [here] = (
            api.cli("experiments", "evaluate", experiment, *data),
            driver.results("evaluate", local, *data),
        )
        assert scored["summary"]["validation"] == here["validation"] and scored["parent"] == experiment
    assert here["validation"] != reference.summary(local)["validation"]


def download_and_run_script(api, experiment, folder):
    api.cli("experiments", "script", experiment, "--output", archive := folder.with_suffix(".zip"))
    shutil.unpack_archive(archive, folder)
    run_script(folder / "train.py")
    return folder


def test_a_translator_trains_as_it_does_locally_and_as_its_script_does(start, project, tiny):
    api = start(LUTHIER_ALLOW_FOLDER=str(tiny("marian")), LUTHIER_GRID_INTENSITY="20").api
    project.write_rows(translations(20))
    runs, settings = Runs(api, project), {"model": tiny("marian"), **COMMON, **TRANSLATING}
    [check] = api.cli(*runs.arguments(settings, "--check"))
    assert check["errors"] == [] and check["rows"][0]["spans"][0]["text"].startswith(">>deu<<")
    assert (
        "it has deu, fra" in api.attempt(*runs.arguments(settings | {"data.target_language": "sv"}, "--check")).stderr
    )
    experiment, local = runs.submit(settings), project.train(settings)
    summary = runs.assert_same_as(experiment, local)["summary"]
    assert summary["validation"] == reference.summary(local)["validation"]
    assert summary["emissions"]["grid_intensity"] == pytest.approx(20)
    assert api.cli("experiments", "evaluate", experiment)[0]["summary"]["validation"] == summary["validation"]
    assert_same_as(local, download_and_run_script(api, experiment, project.folder / "script"))


def test_a_new_model_trains_on_nanogpts_files_and_resumes(runs, api, project):
    settings = {"task": "text", "model": SHAPE, **COMMON, **write_nanogpt(project.folder), "evaluation.samples": 1}
    assert api.cli(*runs.arguments(settings, "--check"))[0]["errors"] == []
    experiment, local = runs.submit(settings), project.train(settings)
    runs.assert_same_as(experiment, local)
    assert driver.events(local, "sample")[0]["text"] in runs.log(experiment)
    assert_same_as(local, download_and_run_script(api, experiment, project.folder / "script"))

    settings |= {"training.schedule": "constant", "training.warmup_steps": 0, "model.dropout": 0.1}
    [longer] = api.cli("experiments", "extend", runs.finish(settings), "--steps=5", "--wait")
    weights = project.train(settings | {"training.steps": 15}, "longer") / "model/model.safetensors"
    assert api.file(longer["id"], "model/model.safetensors") == weights.read_bytes()


def test_a_run_in_an_allowed_folder_can_be_the_model(start, project, model):
    first = project.train({}, "first")
    runs = Runs(start(LUTHIER_ALLOW_FOLDER=f"{model},{first}").api, project)
    runs.assert_same_as(runs.submit({"model": first}), project.train({"model": first}))


def test_a_run_that_stopped_early_can_be_extended(runs, api):
    settings = {"data.validation": 0.2, "evaluation.every": 1, "training.patience": 1, "training.learning_rate": 1e-30}
    [extended] = api.cli("experiments", "extend", runs.finish(settings), "--steps=3", "--wait")
    assert extended["summary"]["steps"] == 2 + 3


def test_a_base_model_is_judged_with_a_stored_key(api, project, model, judge):
    arguments = ["experiments", "evaluate", model, "--data", project.folder / "rows.jsonl"]
    arguments += ["--set=evaluation={judge: {model: big}, max_new_tokens: 4}"]
    assert "needs OPENAI_API_KEY" in api.attempt(*arguments).stderr
    api.http.put("secrets/judge", json={"value": json.dumps(judge.env)}).raise_for_status()
    [scored] = api.cli(*arguments, "--secret=judge")
    assert scored["summary"]["validation"]["judge"] == 0.75 and KEY not in json.dumps(scored)
    assert [row["explanation"] for row in api.items(f"experiments/{scored['id']}/predictions")] == ["fair"] * 18


def test_a_worker_calls_no_private_judge_unless_allowed(start, project, model, judge):
    api = start().api
    api.http.put("secrets/judge", json={"value": json.dumps(judge.env)}).raise_for_status()
    done = api.attempt(
        "experiments",
        "evaluate",
        model,
        "--data",
        project.folder / "rows.jsonl",
        "--set=evaluation.judge.model=big",
        "--secret=judge",
    )
    assert "--allow-network" in done.stderr and judge.prompts == []


def test_a_sweep_is_made_whole_or_not_at_all_and_ranked(api, project):
    arguments = ["sweeps", "create", project.recipe, "--set=data.validation=0.2", "--tag=mine"]
    assert "lora.rank=0" in api.attempt(*arguments, "--vary=lora.rank=[2, 0]").stderr
    assert api.attempt(*arguments, "--vary=data.validation=[0.3, ds_0]").returncode == 2
    assert api.items("experiments") == api.items("sweeps") == []
    [sweep] = api.cli(*arguments, "--vary=training.learning_rate=[1e-6, 1e30, 1e-2]", "--wait")
    assert [(run["values"]["training.learning_rate"], run["status"]) for run in sweep["runs"]] == [
        (1e-2, "succeeded"),
        (1e-6, "succeeded"),
        (1e30, "failed"),
    ]
    assert api.get(f"experiments/{sweep['runs'][0]['run']}")["validation_loss"] == sweep["runs"][0]["score"]
    assert len(api.items("experiments", tag=sweep["id"])) == len(api.items("experiments", tag="mine")) == 3

    [waiting] = api.cli(*arguments, "--set=resources.worker=absent", "--vary=lora.alpha={min: 1, max: 99}", "--runs=4")
    assert [run["status"] for run in api.cli("sweeps", "cancel", waiting["id"])[0]["runs"]] == ["cancelled"] * 4
    api.cli("sweeps", "delete", waiting["id"])
    assert [item["id"] for item in api.cli("sweeps", "list")] == [sweep["id"]] and len(api.items("experiments")) == 7


def test_a_config_is_imported_and_trains_as_it_does_locally(runs, api, project, model):
    project.write_rows(
        [
            {
                "id": n,
                "parent_id": n - 1 if n % 3 else None,
                "system": "a",
                "instruction": f"yes {n}",
                "input": "",
                "output": "no",
            }
            for n in range(30)
        ]
    )
    dataset = {
        "train_dataframe": "rows.jsonl",
        "parent_id_column": "parent_id",
        "system_column": "None",
        "limit_chained_samples": True,
    }
    config = {
        "llm_backbone": str(model),
        "dataset": dataset,
        "prediction": {"metric": "BLEU", "max_length_inference": 4},
    }
    imported = api.post(
        "experiments/import-config", {"config": json.dumps(config | {"training": {"grad_accumulation": 2}})}
    )
    assert imported["recipe"]["training"]["batch_size"] == 4 and imported["notes"]
    project.recipe.write_text(json.dumps(imported["recipe"]))
    runs.assert_same_as(runs.submit(), project.train())
    [check] = api.cli(*runs.arguments({}, "--check"))
    assert check["rows"][0]["ids"] in [row["input_ids"] for row in project.tokens()]
    refusal = api.http.post("experiments/import-config", json={"config": "training: {epochs: x}"})
    assert (refusal.status_code, refusal.json()["errors"][0]["field"]) == (422, "config")
