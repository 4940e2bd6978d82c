"""Exports and file tools as jobs."""

import io
import json
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load, save

import driver
import h2o_run
import lightning_run
from cluster import peak_mib, until
from runs import ENDLESS, Runs


def settled(api, artifact):
    return until(lambda: (state := api.get(f"artifacts/{artifact['id']}"))["status"] != "working" and state)


def make(api, kind, **request):
    artifact = settled(api, api.post("artifacts", {"kind": kind, **request}))
    assert artifact["status"] == "ready", artifact["error"]
    return artifact


def upload(api, name, content):
    return api.http.post("artifacts/upload", files={"file": (name, content)}).raise_for_status().json()["id"]


def content(api, artifact):
    return api.http.get(f"artifacts/{artifact['id']}/content").raise_for_status().content


def zipped(folder):
    with open(shutil.make_archive(folder, "zip", folder.parent, folder.name), "rb") as file:
        return file.read()


def test_every_export_is_the_local_one_and_is_built_once(api, runs, project):
    settings = {"data.validation": 0.2, "name": "run", "training.checkpoint_every": 3, "training.keep_checkpoints": 9}
    experiment, run = runs.finish(settings), project.train(settings)
    for kind, options in [("merged", []), ("merged", ["--step=3", "--dtype=bf16"]), ("adapter", []), ("gguf", [])]:
        local, remote = project.export(run, kind, *options), project.folder / f"remote-{kind}{len(options)}"
        api.cli("export", experiment, f"--format={kind}", "--output", remote, *options)
        assert {path.name for path in remote.iterdir()} == {path.name for path in local.iterdir()}
        for path in set(local.iterdir()) - {local / "README.md", local / "recipe.yaml"}:
            assert (remote / path.name).read_bytes() == path.read_bytes(), path.name
        assert "rows.jsonl" in (remote / "README.md").read_text()

    merged = make(api, "merged", experiment=experiment)
    assert len(api.items("artifacts", experiment=experiment)) == 4 and merged["base_model"].startswith("/")
    assert {file["path"]: file["hash"] for file in merged["inputs"]}.items() < {
        file["path"]: file["hash"] for file in api.items(f"experiments/{experiment}/files")
    }.items()
    assert "model.safetensors" in api.attempt("artifacts", "create", "inspect", merged["id"]).stderr
    whole, path = content(api, merged), f"artifacts/{merged['id']}"
    archive, tag = zipfile.ZipFile(io.BytesIO(whole)), f'"{merged["content"]["hash"]}"'
    assert archive.testzip() is None and archive.namelist() == [file["path"] for file in merged["files"]]
    assert api.http.get(f"{path}/content", headers={"Range": "bytes=999-", "If-Range": tag}).content == whole[999:]
    part = api.http.get(f"{path}/file", params={"path": "config.json"}, headers={"Range": "bytes=5-"})
    assert (part.status_code, part.content) == (206, archive.read("config.json")[5:])

    records = {
        kind: zipfile.ZipFile(io.BytesIO(content(api, make(api, kind, experiment=experiment))))
        for kind in ("predictions", "logs")
    }
    assert records["predictions"].read("predictions.jsonl") == (run / "predictions.jsonl").read_bytes()
    assert b"succeeded" in records["logs"].read("log.txt") and records["logs"].read("metrics.csv").count(b"\n") == 7
    assert content(api, make(api, "card", experiment=experiment)) == archive.read("README.md")
    package = content(api, make(api, "package", experiment=experiment))
    assert torch.package.PackageImporter(io.BytesIO(package)).load_pickle("model", "model.pkl").config.hidden_size == 64

    api.cli("experiments", "delete", experiment)
    assert content(api, merged) == whole
    api.cli("artifacts", "delete", merged["id"])
    assert api.http.get(f"{path}/content").status_code == 404


def test_a_running_experiment_s_checkpoint_exports(api, runs, project):
    experiment = runs.submit(ENDLESS | {"training.keep_checkpoints": 1000})
    step = runs.saved(experiment)
    refused = api.http.post("artifacts", json={"kind": "merged", "experiment": experiment})
    assert refused.status_code == 422 and f"checkpoints of step {step}" in refused.json()["detail"]
    first = make(api, "adapter", experiment=experiment, step=step)
    stored = load(api.file(experiment, f"checkpoints/step-{step:06}/weights.safetensors"))
    found = api.http.get(f"artifacts/{first['id']}/file", params={"path": "adapter_model.safetensors"}).content
    assert all(torch.equal(tensor, stored[name]) for name, tensor in load(found).items())
    runs.saved(experiment, step)
    assert make(api, "adapter", experiment=experiment, step=step)["id"] == first["id"]
    assert api.get(f"experiments/{experiment}")["attempts"] == 1


def test_an_adapter_on_an_earlier_experiment_brings_its_base(api, runs, project):
    second = runs.finish({"model": runs.finish({"lora": "none"})})
    for kind in ("adapter", "merged"):
        api.cli("export", second, f"--format={kind}", "--output", project.folder / kind)
    options = ["--prompt=a", "--max-new-tokens=9"]
    answers = [driver.results("chat", project.folder / kind, *options)[0]["text"] for kind in ("adapter", "merged")]
    assert answers[0] == answers[1] and 'subfolder="base"' in (project.folder / "adapter/README.md").read_text()


def test_file_tools_chain_and_refuse_by_field(api, tmp_path):
    up, down = torch.randn(8, 2), torch.randn(2, 8)
    names = ["lora_unet_a", "lora_te_text_model_a"]
    torch.save({f"{n}.lora_{k}.weight": t for n in names for k, t in [("up", up), ("down", down)]}, tmp_path / "é.pt")
    [converted] = api.cli("artifacts", "create", "convert", tmp_path / "é.pt", "--dtype=fp16")
    assert api.cli("artifacts", "create", "convert", tmp_path / "é.pt", "--dtype=f16") == [converted]
    assert converted["inputs"] == api.get(f"artifacts/{converted['request']['source']}")["files"]
    stripped = make(
        api, "strip_text_encoders", source=make(api, "rescale_lora", source=converted["id"], factor=2)["id"]
    )
    api.cli("artifacts", "download", stripped["id"], "--output", tmp_path / "out.safetensors")
    found = load((tmp_path / "out.safetensors").read_bytes())
    assert len(found) == 2 and torch.equal(found["lora_unet_a.lora_up.weight"], 2 * up.half())
    assert json.loads(content(api, make(api, "inspect", source=stripped["id"])))["lora"]["ranks"] == [2]

    for request, field in [
        ({"kind": "convert"}, "source"),
        ({"kind": "convert", "source": "art_absent"}, "source"),
        ({"kind": "merged", "experiment": "exp_absent"}, "experiment"),
        ({"kind": "convert", "source": stripped["id"], "factor": 2}, "factor"),
        ({"kind": "convert", "source": stripped["id"], "dtype": "q8_0"}, "dtype"),
        ({"kind": "rescale_lora", "source": stripped["id"], "factor": 0}, "factor"),
    ]:
        assert api.http.post("artifacts", json=request).json()["errors"][0]["field"] == field
    failed = settled(api, api.post("artifacts", {"kind": "convert", "source": upload(api, "cut.ckpt", b"PK\3\4 cut")}))
    assert (failed["status"], failed["error"]) == ("failed", "cannot read cut.ckpt: it is cut short, or damaged")


def test_a_zipped_lightning_run_is_packaged(api, tmp_path):
    run = lightning_run.make_run(tmp_path / "run")
    (run / "checkpoints/cut.ckpt").write_text("cut")
    source = upload(api, "run.zip", zipped(run))
    every = make(api, "package", source=source, code="code")
    assert len(every["files"]) == 2 and "checkpoints/cut.ckpt" in every["notes"][0]
    (tmp_path / "one.pt").write_bytes(
        content(api, make(api, "package", source=source, code="code", checkpoints="*/*=1*"))
    )
    lightning_run.assert_gives_the_outputs(tmp_path / "one.pt", run)

    outside = io.BytesIO()
    with zipfile.ZipFile(outside, "w") as archive:
        archive.writestr("../a.ckpt", "a")
    for request, message in [
        ({"source": source, "code": "code", "strict": True}, "cut.ckpt"),
        ({"source": source, "code": "../.."}, "no such folder"),
        ({"source": upload(api, "outside.zip", outside.getvalue())}, "outside itself"),
    ]:
        assert message in settled(api, api.post("artifacts", {"kind": "package", **request}))["error"]


def test_a_zipped_h2o_run_becomes_an_experiment(api, runs, project, model):
    h2o_run.make_run(project.folder / "h2o", model)
    experiment = make(api, "import_h2o", source=upload(api, "h2o.zip", zipped(project.folder / "h2o")))["imported"]
    assert api.get(f"experiments/{experiment}")["status"] == "succeeded"
    driver.results("import-run", project.folder / "h2o", "--output", local := project.folder / "local")
    api.cli("export", experiment, "--format=merged", "--output", project.folder / "merged")
    expected = (project.export(local, "merged") / "model.safetensors").read_bytes()
    assert (project.folder / "merged/model.safetensors").read_bytes() == expected
    runs.assert_same_as(runs.finish({"model": experiment}), project.train({"model": local}))


@pytest.mark.parametrize("ending", ["killed", "cancelled"])
def test_a_job_outlives_its_service_or_stops_and_leaves_no_blob(start, ending):
    cluster, weights = start(), {"w": torch.arange(40_000_000, dtype=torch.float32).remainder(1000)}
    api, blobs = cluster.api, cluster.data / "blobs/artifacts"
    request = {"kind": "convert", "source": upload(api, "large.safetensors", save(weights)), "dtype": "fp16"}
    # The job gets as far as storing its result.
    with cluster.locked("artifacts.outbox"):
        artifact = api.post("artifacts", request)
        until(lambda: len(list(blobs.glob("*"))) == 2)
        assert (
            peak_mib(cluster.pid("artifacts")) < 100
            and api.http.get(f"artifacts/{artifact['id']}/content").status_code == 409
        )
        cluster.kill("artifacts")
    if ending == "cancelled":
        assert until(lambda: api.post(f"artifacts/{artifact['id']}/cancel"))["status"] == "cancelled"
        until(lambda: len(list(blobs.glob("*"))) == 1)
        assert (artifact := api.post("artifacts", request))["status"] != "cancelled"
    assert torch.equal(load(content(api, settled(api, artifact)))["w"], weights["w"].half())
    assert api.http.post(f"artifacts/{artifact['id']}/cancel").status_code == 409
    until(lambda: len(list(blobs.glob("*"))) == 2 and not list((cluster.data / "artifacts/scratch").iterdir()))


def test_an_export_waits_out_the_experiments_service(start, project):
    cluster = start()
    experiment = Runs(cluster.api, project).finish()
    with cluster.locked("artifacts.chores"):
        artifact = cluster.api.post("artifacts", {"kind": "merged", "experiment": experiment})
        cluster.kill("artifacts")
        cluster.kill("experiments")
    assert settled(cluster.api, artifact)["status"] == "ready"
