"""Base models that the platform holds, and publications."""

import shutil

import pytest

import reference
from cluster import until
from fake_hub import TOKEN
from runs import Runs


@pytest.fixture
def cluster(start, writable_hub, model):
    writable_hub.add("maker/base", model)
    # The machine's own token is never used.
    cluster = start(**writable_hub.env)
    cluster.api.cli("secrets", "set", "hub", input=TOKEN)
    return cluster


def test_a_model_is_fetched_once_and_pinned_and_then_needs_no_hub(cluster, writable_hub, project, tiny):
    api, hub, runs = cluster.api, writable_hub, Runs(cluster.api, project)
    hub.repos["maker/base"]["files"] |= {"README.md": b"---\nlicense: mit\n---\n", "pytorch_model.bin": b"unused"}
    assert "private or gated" in api.attempt("models", "fetch", "maker/base").stderr
    [held] = api.cli("models", "fetch", "maker/base", "--secret=hub")
    assert (held["commit"], held["trainable"], held["license"]) == (hub.head("maker/base"), True, "mit")
    assert held["parameters"] == reference.load(tiny("llama")).num_parameters() and not hub.count("pytorch_model")

    hub.repos["maker/base"]["commits"] += 1
    hub.requests.clear()
    experiment = runs.finish({"model": "maker/base"})
    runs.assert_same_as(experiment, project.train())
    api.cli("export", experiment, "--format=merged", "--output", project.folder / "merged")
    assert api.get(f"experiments/{experiment}")["recipe"]["model"] == f"maker/base@{held['commit']}"
    assert not hub.requests and "license: mit" in (project.folder / "merged/README.md").read_text()

    files = hub.repos["maker/base"]["files"]
    hub.repos["maker/base"]["files"] = {"config.json": files["config.json"]}
    assert api.attempt("models", "fetch", "maker/base", "--secret=hub").returncode == 2
    assert api.cli(*runs.arguments({"model": "maker/base"}, "--check"))[0]["rows"]
    hub.repos["maker/base"]["files"] = files
    [newer] = api.cli("models", "fetch", "maker/base", "--secret=hub")
    assert api.get(f"experiments/{runs.finish({'model': 'maker/base'})}")["recipe"]["model"].endswith(newer["commit"])
    assert [model["id"] for model in api.cli("models", "list")] == [newer["id"], held["id"]]
    assert experiment in api.attempt("models", "delete", held["id"]).stderr
    api.cli("experiments", "delete", experiment)
    api.cli("models", "delete", held["id"])
    until(lambda: len(list((cluster.data / "blobs/models").iterdir())) == len(newer["files"]))

    hub.add("maker/other", tiny("llama"))
    hub.repos["maker/other"]["files"]["config.json"] = b'{"model_type": "mamba"}'
    assert api.attempt("models", "fetch", "maker/other", "--secret=hub").returncode == 2
    other = api.items("models")[0]
    assert other["trainable"] is False and "`mamba`" in other["reason"] and not hub.count("other.*safetensors")


def test_a_public_model_is_fetched_once_for_all_projects(cluster, writable_hub, tiny):
    hub, writable_hub.repos["maker/base"]["private"] = writable_hub, False
    apis = [cluster.api, cluster.api.new_project()]
    models = [api.cli("models", "fetch", "maker/base")[0] for api in apis]
    assert (
        models[0]["files"] == models[1]["files"]
        and hub.requests.count(("GET", f"/maker/base/resolve/{hub.head('maker/base')}/model.safetensors")) == 1
    )
    assert "another name" in apis[0].attempt("models", "upload", tiny("qwen2"), "--name=maker/base").stderr
    apis[0].cli("models", "delete", models[0]["id"])
    until(lambda: not cluster.sql("SELECT FROM hub.chores"))
    assert (
        apis[1].http.get(f"models/{models[1]['id']}/file", params={"path": "config.json"}).json()["hidden_size"] == 64
    )


def test_an_uploaded_model_trains_for_its_project_alone(api, runs, project, tiny, shared):
    folder = shutil.copytree(tiny("gpt2"), project.folder / "my gpt")
    (folder / "notes.txt").write_text("stays here")
    [held] = api.cli("models", "upload", folder)
    assert (held["name"], held["trainable"]) == ("local/my-gpt", True) and "notes.txt" not in str(held["files"])
    assert api.cli("models", "upload", folder) == [held]
    assert api.cli(*runs.arguments({"model": held["name"]}, "--check"))[0]["rows"]
    runs.assert_same_as(runs.finish({"model": held["name"]}), project.train({"model": folder}))
    assert shared.api.http.post("models", json={"model": f"{held['name']}@{held['commit']}"}).status_code == 424

    reference.edit_json(folder / "config.json", n_layer=3)
    [broken] = api.cli("models", "upload", folder, "--name=team/broken")
    assert broken["trainable"] is False and "is missing" in broken["reason"] and "scratch" not in broken["reason"]


def test_a_publication_outlives_a_crash_and_its_experiment_names_it(cluster, writable_hub, project):
    api, hub = cluster.api, writable_hub
    experiment = Runs(api, project).finish({"model": "maker/base", "name": "My lute"}, "--secret=hub")
    hub.faults = [("/verify", lambda answer: cluster.kill("hub") or answer())]
    publication = until(
        lambda: api.http.post(
            "publications", json={"experiment": experiment, "secret": "hub"}, headers={"Idempotency-Key": "a"}
        ).raise_for_status()
    ).json()
    published = until(lambda: api.get(f"publications/{publication['id']}")["published"])
    stored = hub.repos["maker/My-lute"]
    assert (stored["private"], stored["commits"], hub.count("/complete/"), len(api.items("publications"))) == (
        True,
        1,
        1,
        1,
    )
    assert api.get(f"experiments/{experiment}")["published"] == published and '"maker/My-lute"' in published["usage"]
    weights = api.http.get(f"artifacts/{publication['artifact']}/file", params={"path": "model.safetensors"})
    assert stored["files"]["model.safetensors"] == weights.content and "recipe.yaml" in stored["files"]
    api.cli("export", experiment, "--format=card", "--output", project.folder / "card.md")
    assert published["usage"] in (project.folder / "card.md").read_text()

    hub.transfer = "xet"
    [adapter] = api.cli("publish", experiment, "--format=adapter", "--secret=hub", "--repository=team/a", "--public")
    assert not adapter["private"] and "adapter_model.safetensors" in hub.repos["team/a"]["files"] and hub.count("xorbs")
    [upload] = api.cli("artifacts", "upload", project.folder / "rows.jsonl")
    assert "is public" in api.attempt("publish", upload["id"], "--secret=hub", "--repository=team/a").stderr
    api.cli("publish", upload["id"], "--secret=hub")
    assert list(hub.repos["maker/rows"]["files"]) == ["rows.jsonl"]

    hub.faults = [("whoami", lambda _: (429, {}, {"Retry-After": 200}))]
    waiting = api.post("publications", {"artifact": upload["id"], "secret": "hub", "repository": "late"})
    assert (
        api.cli("publications", "cancel", waiting["id"])[0]["status"] == "cancelled" and "maker/late" not in hub.repos
    )

    # Known fault 26.
    cluster.__exit__()
    written = [path.read_bytes() for path in cluster.data.rglob("*") if path.is_file()]
    written += [data for repository in hub.repos.values() for data in repository["files"].values()]
    assert not any(TOKEN.encode() in data for data in written) and not hub.leaked
