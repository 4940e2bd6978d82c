"""Models by Hub id."""

import pytest
from huggingface_hub import snapshot_download

import driver
import reference
from fake_hub import TOKEN


def test_a_private_sharded_model_is_cached_pinned_and_used_offline(project, hub):
    settings = {"model": "maker/tiny"}
    run = project.train(settings, env=hub.env)
    assert reference.weight_bytes(run) == reference.weight_bytes(project.train({}, "from-folder"))
    assert f"maker/tiny@{'a' * 40}" in (run / "recipe.yaml").read_text()
    assert {token for is_storage, _, token in hub.requests if is_storage} == {None}
    assert not any(TOKEN.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())
    cached = snapshot_download("maker/tiny", cache_dir=hub.env["HF_HUB_CACHE"], local_files_only=True)
    assert reference.load(cached).config.model_type == "llama"

    hub.commit, hub.requests = "b" * 40, []
    assert "already finished" in project.attempt(settings, env=hub.env).stderr
    project.train(settings, "offline", env={**hub.env, "HF_HUB_OFFLINE": "1"})
    assert not hub.requests
    assert "b" * 40 in (project.train(settings, "newer", env=hub.env) / "recipe.yaml").read_text()
    hub.stop()
    assert driver.results("chat", "maker/tiny", "--prompt=a", "--max-new-tokens=1", env=hub.env)[0]["tokens"] == 1


@pytest.mark.parametrize(
    ("model", "env", "message"),
    [
        ("maker/absent", {}, "check the name"),
        ("maker/tiny", {"HF_TOKEN": ""}, "HF_TOKEN"),
        ("maker/tiny", {"HF_HUB_OFFLINE": "1"}, "not in the cache"),
    ],
)
def test_a_missing_model_is_explained(project, hub, model, env, message):
    done = project.attempt({"model": model}, env={**hub.env, **env})
    assert done.returncode == 2 and model in done.stderr and message in done.stderr and TOKEN not in done.stderr


def test_an_unsupported_model_is_refused_before_its_weights_download(project, hub):
    reference.edit_json(hub.folder / "config.json", model_type="mamba")
    done = project.attempt({"model": "maker/tiny"}, env=hub.env)
    assert done.returncode == 2 and "`mamba` is not supported" in done.stderr
    assert not any("safetensors" in path for _, path, _ in hub.requests)


def test_an_adapter_on_the_hub_goes_on_as_its_folder_does(project, hub):
    hub.folder = project.export(project.train({"lora.rank": 3}, "first"), "adapter")
    from_hub, from_folder = (
        project.train({"model": "maker/tiny"}, env=hub.env),
        project.train({"model": hub.folder}, "next"),
    )
    assert reference.weight_bytes(from_hub) == reference.weight_bytes(from_folder)
