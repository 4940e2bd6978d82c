"""What users do with experiments and datasets."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import driver
import reference
from cluster import until
from runs import ENDLESS, LONG_RUN, WEIGHTS


@pytest.mark.parametrize("lora", [{"dropout": 0.1}, "none"])
def test_a_submitted_run_downloads_as_the_run_that_training_locally_gives(runs, api, project, lora):
    project.write_rows(driver.read_lines(project.folder / "rows.jsonl")[:7], "held.jsonl")
    settings = {"lora": lora, "data.validation": project.folder / "held.jsonl"}
    experiment, local, fetched = runs.finish(settings), project.train(settings), project.folder / "fetched"
    api.cli("experiments", "download", experiment, "--output", fetched)
    assert reference.weight_bytes(fetched) == reference.weight_bytes(local)
    ours, theirs = ((project.export(run, "merged") / "model.safetensors").read_bytes() for run in (fetched, local))
    assert ours == theirs
    predictions = driver.read_lines(local / "predictions.jsonl")
    assert api.items(f"experiments/{experiment}/predictions", limit=3) == predictions
    assert api.cli("experiments", "predictions", experiment) == predictions
    state = api.get(f"experiments/{experiment}")
    assert state["summary"]["validation"] == json.loads((local / "summary.json").read_text())["validation"]
    assert (state["progress"], state["validation_loss"]) == (1, state["summary"]["validation"]["loss"])
    assert "already exists" in api.attempt("experiments", "download", experiment, "--output", fetched).stderr


def test_a_check_shows_the_tokens_that_training_uses_and_names_what_is_wrong(runs, api, project):
    project.write_rows([*driver.read_lines(project.folder / "rows.jsonl"), {"messages": []}])
    skip = {"data.bad_rows": "skip"}
    [check] = api.cli(*runs.arguments(skip, "--check"))
    labels = [
        [id if learned else -100 for id, learned in zip(row["ids"], row["learned"], strict=True)]
        for row in check["rows"]
    ]
    assert labels == [row["labels"] for row in project.tokens(skip)[:5]]
    assert check["errors"] == []
    [started] = driver.events(project.train(skip), "started")
    assert check["memory"]["trained_parameters"] == started["trained_parameters"]
    assert api.items("experiments") == []

    good = json.loads(project.recipe.read_text()) | {"data": {"train": api.items("datasets")[0]["id"]}}
    for change, field, words in [
        ({"training": {"learning_rat": 1}}, "training.learning_rat", "did you mean"),
        ({"data": {"train": "ds_0"}}, "data.train", "no dataset"),
        ({"data": {"train": str(project.folder / "rows.jsonl")}}, "data.train", "upload or import"),
    ]:
        [error] = api.post("experiments/check", good | change)["errors"]
        assert error["field"] == field and words in error["message"]
        refusal = api.http.post("experiments", json=good | change)
        assert (refusal.status_code, refusal.json()["errors"]) == (422, [error])
        assert refusal.headers["Content-Type"] == "application/problem+json"
    assert api.post("experiments/check", good | {"lora": {"targets": ["x"]}})["errors"][0]["field"] == "lora.targets"
    assert api.attempt(*runs.arguments(skip | {"data.max_length": 9999}, "--check")).returncode == 2


def test_pause_resume_cancel_and_retry_lose_no_step(runs, api, unbroken):
    experiment = runs.submit(LONG_RUN)
    for stop, status, wrong, again in [
        ("pause", "paused", "retry", "resume"),
        ("cancel", "cancelled", "resume", "retry"),
    ]:
        runs.saved(experiment, after=api.get(f"experiments/{experiment}")["step"])
        assert api.get(f"experiments/{experiment}")["seconds_left"] > 0
        api.cli("experiments", stop, experiment)
        state = api.at_rest(experiment)
        assert (state["status"], state["summary"]["steps"]) == (status, state["step"])
        assert api.file(experiment, WEIGHTS) and api.post(f"experiments/{experiment}/{stop}")["status"] == status
        refused = api.attempt("experiments", wrong, experiment)
        assert refused.returncode == 2 and again in refused.stderr
        api.cli("experiments", again, experiment)
    runs.assert_same_as(experiment, unbroken())
    assert "went back" not in runs.log(experiment)
    everything = list(api.updates(experiment))
    assert list(api.updates(experiment, after=everything[499][0])) == everything[500:]


def test_an_extended_run_is_the_longer_run_and_outlives_its_parent(runs, api, project):
    settings = {"training.schedule": "constant", "training.warmup_steps": 2, "lora.dropout": 0.1}
    short = runs.finish(settings | {"training.epochs": 1})
    before = api.items(f"experiments/{short}/files")
    [longer] = api.cli("experiments", "extend", short, "--epochs=2", "--wait")
    runs.assert_same_as(longer["id"], project.train(settings | {"training.epochs": 3}))
    assert api.items(f"experiments/{short}/files") == before and longer["parent"] == short
    [longest] = api.cli("experiments", "extend", longer["id"], "--steps=4")
    api.cli("experiments", "delete", short, longer["id"])
    runs.assert_same_as(longest["id"], project.train(settings | {"training.steps": 19}, "longest"))


def test_clones_with_and_without_the_weights_and_their_comparison(runs, api):
    first = runs.finish({"training.steps": 30, "training.batch_size": 18}, "--tag=a")
    [same] = api.cli("experiments", "clone", first, "--wait")
    assert api.file(same["id"], WEIGHTS) == api.file(first, WEIGHTS) and same["tags"] == ["a"]
    # A rate too small to change anything shows where it started.
    [warm] = api.cli("experiments", "clone", first, "--weights", "--set=training.learning_rate=1e-30", "--wait")
    assert api.file(warm["id"], WEIGHTS) == api.file(first, WEIGHTS)
    assert warm["summary"]["first_loss"] < same["summary"]["first_loss"]
    assert (
        "starting adapter has"
        in api.attempt("experiments", "clone", first, "--weights", "--set=lora.rank=2", "--wait").stderr
    )

    [comparison] = api.cli("experiments", "compare", first, warm["id"])
    differences = {setting["key"]: setting["values"] for setting in comparison["settings"]}
    assert differences.keys() == {"name", "model", "training.learning_rate"}
    assert differences["training.learning_rate"] == [
        3e-3,
        1e-30,
    ]
    assert [series[0]["count"] for series in comparison["metrics"]] == [30, 30]
    assert len(api.get("experiments/compare", ids=f"{first},{warm['id']}")["settings"]) > 40
    for command in [["compare", first, warm["id"]], ["show", first], ["metrics", first], ["list"], ["watch", first]]:
        assert "loss" in api.attempt("experiments", *command).stdout.lower()


def test_a_local_run_is_uploaded_whole_and_an_unfinished_one_resumes(runs, api, project, unbroken):
    [finished] = api.cli("experiments", "upload", unbroken())
    runs.assert_same_as(finished["id"], unbroken())

    # As a kill leaves it: the newest checkpoint and the results unwritten, and half a line of events.
    run = project.train(LONG_RUN)
    newest = max((run / "checkpoints").iterdir())
    newest.rename(project.folder / "newest")
    (run / "summary.json").unlink()
    (run / "events.jsonl").write_bytes((run / "events.jsonl").read_bytes()[:-20])
    [killed] = api.cli("experiments", "upload", run)
    assert killed["status"] == "paused"
    api.cli("experiments", "resume", killed["id"])
    runs.assert_same_as(killed["id"], unbroken())


def test_charts_keep_spikes_and_count_every_point(api, project):
    run, generator = project.train(), random.Random(1)
    started, step = driver.events(run, "started")[0], driver.events(run, "step")[0]
    losses = {number: generator.random() for number in range(1, 20001)} | {777: 9.0, 12345: -9.0}
    driver.write_lines(
        run / "events.jsonl", [started, *({**step, "step": n, "loss": loss} for n, loss in losses.items())]
    )
    path = f"experiments/{api.cli('experiments', 'upload', run)[0]['id']}/metrics"
    for _ in range(40):
        (first, last), points = sorted(generator.sample(range(1, 20001), 2)), generator.choice([4, 30, 300, 10000])
        [series] = api.items(path, names="loss", points=points, to=last, **{"from": first})
        expected = [losses[number] for number in range(first, last + 1)]
        assert series["count"] == len(expected) and min(points // 3, len(expected)) <= len(series["steps"]) <= points
        assert series["values"] == [losses[number] for number in series["steps"]]
        assert (series["steps"][0], series["steps"][-1]) == (first, last)
        assert (min(series["values"]), max(series["values"])) == (min(expected), max(expected))


def test_lists_search_filter_sort_and_page(runs, api):
    done = [runs.finish({"name": f"done {seed}", "training.seed": seed, "data.validation": 0.2}) for seed in range(3)]
    names = ["Zither", "100% 'lute'", "ÉCOLE_1", "banjo", "banjo"]
    waiting = [runs.submit({"name": name, "resources.worker": "absent"}, f"--tag=t{len(name)}") for name in names]
    assert len(api.items("datasets")) == 1

    def ids(**query):
        return [item["id"] for item in api.items("experiments", limit=2, **query)]

    assert ids() == ids(order="asc")[::-1] == (done + waiting)[::-1] == ids(dataset=api.items("datasets")[0]["id"])
    assert (
        ids(sort="name")
        == ids(sort="name", order="desc")[::-1]
        == [waiting[1], *waiting[3:], *done, waiting[0], waiting[2]]
    )
    by_loss = sorted(done, key=lambda id: api.get(f"experiments/{id}")["validation_loss"])
    assert ids(sort="validation_loss") == by_loss + waiting
    assert ids(sort="validation_loss", order="desc") == by_loss[::-1] + waiting[::-1]
    assert (ids(search="%"), ids(search="école"), ids(search="\\")) == ([waiting[1]], [waiting[2]], [])
    assert (ids(status="succeeded"), ids(tag="t5", status="queued")) == (done[::-1], waiting[:2:-1])

    api.cli("experiments", "rename", done[0], "Kept")
    api.cli("experiments", "tag", done[0], "x", "Y")
    assert api.cli("experiments", "tag", done[0], "x", "--remove")[0]["tags"] == ["Y"]
    assert [item["id"] for item in api.cli("experiments", "list", "--search=kept", "--tag=Y")] == done[:1]
    outcomes = api.post("experiments/batch", {"action": "cancel", "ids": [done[0], "absent", *waiting]})["items"]
    assert [outcome["error"] and outcome["error"]["status"] for outcome in outcomes] == [409, 404] + [None] * 5
    assert ids(status="cancelled") == waiting[::-1]


def test_deleting_a_running_experiment_frees_its_device(runs, api):
    experiment = runs.submit(ENDLESS)
    runs.saved(experiment)
    api.cli("experiments", "delete", experiment)
    assert api.http.get(f"experiments/{experiment}").status_code == 404
    runs.finish()


def test_a_dataset_is_never_deleted_from_under_an_experiment(api, project):
    recipe = json.loads(project.recipe.read_text()) | {"resources": {"worker": "absent"}}
    with ThreadPoolExecutor() as pool:
        for number in range(40):
            dataset = api.upload("a.csv", b"prompt,answer\na,%d\n" % number)["id"]
            create = pool.submit(api.http.post, "experiments", json=recipe | {"data": {"train": dataset}})
            delete = pool.submit(
                lambda dataset=dataset: [api.get("workers"), api.http.delete(f"datasets/{dataset}")][1]
            )
            assert (create.result().status_code, delete.result().status_code) in [(201, 409), (422, 204)]
    pinned = api.upload("b.csv", b"prompt,answer\na,b\n")["id"]
    assert api.http.post("experiments", json=recipe | {"name": "", "data": {"train": pinned}}).status_code == 422
    api.cli("datasets", "delete", pinned)


def test_datasets_as_people_save_them(runs, api, project):
    text = "Export of 4 January\n\nprompt;answer\n" + "".join(f"café {n};yes {n}\r\n" for n in range(8))
    file = project.folder / 'my "rows" 日本.CSV'
    file.write_text(text, encoding="utf-16")
    [dataset] = api.cli("datasets", "upload", file)
    assert (dataset["name"], dataset["rows"], dataset["columns"]) == (file.name, 8, ["prompt", "answer"])
    api.cli("datasets", "download", dataset["id"], "--output", project.folder / "again")
    assert (project.folder / "again").read_bytes() == file.read_bytes()
    runs.assert_same_as(runs.submit({"data.train": dataset["id"]}), project.train({"data.train": file}))

    file.write_text('{"prompt": "a"}\n{"prompt"\n')
    refused = api.attempt("datasets", "upload", file.rename(project.folder / "broken.jsonl"))
    assert refused.returncode == 2 and "line 2" in refused.stderr
    assert [dataset["status"] for dataset in api.items("datasets")] == ["failed", "ready"]
    large = api.upload("large.json", json.dumps([{"prompt": "é" * 99, "answer": "b"}] * 20000).encode())
    large = until(lambda: (found := api.get(f"datasets/{large['id']}"))["status"] != "importing" and found)
    assert (large["status"], large["rows"], large["columns"]) == ("ready", 20000, ["prompt", "answer"])
    [check] = api.cli(*runs.arguments({"data.train": large["id"]}, "--check"))
    assert len(check["rows"]) == 5 and "only its first 1000 rows" in check["warnings"][0]


def test_a_repeated_create_makes_one_thing(api, project):
    dataset = api.upload("a.csv", b"prompt,answer\na,b\n")["id"]
    recipe = json.loads(project.recipe.read_text()) | {"data": {"train": dataset}, "resources": {"worker": "absent"}}
    for path, request, other in [
        ("experiments", {"json": recipe}, {"json": recipe | {"name": "other"}}),
        ("datasets", {"files": {"file": ("b.csv", b"a,b\n1,2")}}, {"files": {"file": ("b.csv", b"a,b\n1,3")}}),
        ("keys", {"json": {"name": "a", "role": "viewer"}}, {"json": {"name": "a", "role": "admin"}}),
    ]:
        count, headers = len(api.items(path)), {"Idempotency-Key": path}
        with ThreadPoolExecutor(6) as pool:
            replies = [pool.submit(api.http.post, path, headers=headers, **request) for _ in range(6)]
        assert len({(reply.result().json()["id"], reply.result().json().get("key")) for reply in replies}) == 1
        assert api.http.post(path, headers=headers, **other).status_code == 422
        assert len(api.items(path)) == count + 1
    api.cli("experiments", "delete", api.items("experiments")[0]["id"])
    until(lambda: api.http.delete(f"datasets/{dataset}").status_code == 204)
