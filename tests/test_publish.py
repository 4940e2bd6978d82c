"""`luthier publish`, on a local Hub that the official client works with too."""

import os
import random
import subprocess
import sys
import time

import pytest

import driver
from fake_hub import TOKEN
from writable_hub import PART

OFFICIAL = """
import sys, huggingface_hub as hub
hub.create_repo("theirs", private=True)
hub.upload_folder(repo_id="maker/theirs", folder_path=sys.argv[1])
for name in ("theirs", "files"):
    hub.snapshot_download(f"maker/{name}", local_dir=f"{sys.argv[2]}/{name}")
"""


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and "/." not in f"/{path.relative_to(folder)}"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.fixture
def files(tmp_path):
    folder, generator = tmp_path / "files", random.Random(0)
    (folder / "in ner").mkdir(parents=True)
    for name, size in [("a.bin", 11 * PART + 1), ("b.bin", PART), ("in ner/é.pt", 2 * PART), ("empty.bin", 0)]:
        (folder / name).write_bytes(bytes(generator.choices(b"abcd", k=size)))
    (folder / "README.md").write_text("---\nlicense: mit\n---\nText")
    (folder / ".env").write_text("secret")
    return folder


@pytest.mark.parametrize("transfer", ["lfs", "xet", "xet_only"])
def test_both_clients_upload_the_same_files_by_each_transfer(writable_hub, files, tmp_path, transfer):
    hub, writable_hub.transfer = writable_hub, transfer
    [published] = driver.results("publish", files, env=hub.env)
    assert (published["repository"], published["private"]) == ("maker/files", True)
    assert hub.repos["maker/files"] == {"private": True, "files": contents(files), "commits": 1}
    assert (hub.count("/put/") > 12, hub.count("/xorbs/") > 0) == (transfer == "lfs", transfer != "lfs")
    assert published["commit"] == hub.head("maker/files") and not hub.leaked and not hub.count("telemetry")

    hub.requests.clear()
    driver.results("publish", files, env=hub.env)
    assert not hub.count("/put/|/xorbs/") and (transfer == "xet_only" or hub.repos["maker/files"]["commits"] == 1)

    (files / ".env").unlink()
    hub.objects.clear()
    env = {**os.environ, **hub.env, "HF_HOME": str(tmp_path / "own"), "HF_HUB_DISABLE_XET": str(int(transfer == "lfs"))}
    subprocess.run([sys.executable, "-c", OFFICIAL, files, tmp_path / "back"], env=env, check=True)
    assert contents(tmp_path / "back/theirs") == contents(tmp_path / "back/files") == contents(files)


@pytest.mark.parametrize("kind", ["merged", "adapter"])
def test_a_published_model_loads_by_its_card_s_own_code(project, writable_hub, tiny, kind):
    hub = writable_hub
    hub.add("maker/base", tiny("llama"))
    hub.repos["maker/base"]["files"]["README.md"] = b"---\nlicense: apache-2.0\n---\n"
    settings = {"model": "maker/base", "name": "Café / run #1", "data.validation": 0.2}
    run = project.train(settings, env=hub.env)
    [published] = driver.results("publish", run, f"--format={kind}", env=hub.env)
    stored = hub.repos["maker/Cafe-run-1"]["files"]
    card = stored["README.md"].decode()
    assert published["usage"] in card and 'MODEL = "maker/Cafe-run-1"' in published["usage"]
    assert "base_model: maker/base" in card and "license: apache-2.0" in card and b"rank: 16" in stored["recipe.yaml"]
    # Known fault 26.
    written = [*stored.values(), *contents(run).values()]
    assert not any(TOKEN.encode() in data for data in written)
    assert not any(str(project.folder).encode() in data for data in stored.values())

    env = {**os.environ, **hub.env, "HF_HOME": str(project.folder / "own"), "HF_HUB_CACHE": str(project.folder / "c")}
    done = subprocess.run([sys.executable, "-c", published["usage"]], env=env, capture_output=True, text=True)
    [answer] = driver.results("chat", run, "--prompt=Hello there", "--max-new-tokens=64", env=hub.env)
    assert done.stdout[:20].strip("\ufffd\n") == answer["text"][:20].strip("\ufffd\n") != "", done.stderr
    driver.results("export", run, "--format=card", "--output", project.folder / "card.md", env=hub.env)
    assert ("maker/Cafe-run-1" in (project.folder / "card.md").read_text()) == (kind == "merged")

    other = "adapter" if kind == "merged" else "merged"
    done = driver.run("publish", run, f"--format={other}", env=hub.env)
    assert done.returncode == 2 and "cannot share a repository" in done.stderr


def test_gguf_is_published_and_an_earlier_model_s_shards_go(project, writable_hub):
    hub, run = writable_hub, project.train()
    hub.add("team/a", private=False)
    hub.repos["team/a"]["files"] = {"model-00001-of-00002.safetensors": b"a", "notes.txt": b"b"}
    hub.repos["team/a"]["files"]["model.safetensors.index.json"] = b"{}"
    for kind in ("merged", "gguf"):
        driver.results("publish", run, f"--format={kind}", "--repository=team/a", "--public", env=hub.env)
    stored = hub.repos["team/a"]["files"]
    assert {name for name in stored if name.startswith(("model", "no"))} == {
        "model.safetensors",
        "model-F16.gguf",
        "notes.txt",
    }
    assert "Modelfile" in stored and b"hf download team/a" in stored["README.md"]
    assert stored["model.safetensors"] == (project.export(run, "merged") / "model.safetensors").read_bytes()
    (project.folder / "model_v2.safetensors").write_bytes(b"lone")
    driver.results("publish", project.folder / "model_v2.safetensors", "--repo=team/a", "--public", env=hub.env)
    assert hub.repos["team/a"]["files"] == stored | {"model_v2.safetensors": b"lone"}
    done = driver.run("publish", run, "--format=adapter", env=hub.env)
    assert done.returncode == 2 and "is a folder" in done.stderr
    assert "not card" in driver.run("publish", run, "--format=card", env=hub.env).stderr
    assert "is a run" in driver.run("publish", run.parent, "--repo=all", env=hub.env).stderr and len(hub.repos) == 1


def test_a_private_publication_never_lands_in_a_public_repository(writable_hub, files):
    hub = writable_hub
    hub.add("maker/files", private=False)
    done = driver.run("publish", files, env=hub.env)
    assert done.returncode == 2 and "is public" in done.stderr and not hub.count("preupload")

    def opened(answer):
        hub.repos["maker/files"]["private"] = False
        return answer()

    hub.add("maker/files")
    hub.faults = [("/verify", opened)]
    assert "is public" in driver.run("publish", files, env=hub.env).stderr and not hub.repos["maker/files"]["files"]


def test_limits_and_faults_are_waited_out_and_give_one_commit(writable_hub, files):
    hub, times = writable_hub, []

    def timed(reply):
        return lambda answer: times.append(time.monotonic()) or reply or answer()

    hub.faults = [
        ("whoami", timed((429, {}, {"RateLimit": '"api";r=0;t=1'}))),
        ("whoami", timed(None)),
        ("create", lambda _: (409, {"error": "another conflicting operation is in progress"}, {})),
        ("/put/.*/7", lambda _: (503, {}, {"Retry-After": 0})),
        # It lands, and its answer is lost.
        ("/commit/", lambda answer: answer() and (504, {}, {})),
    ]
    driver.results("publish", files, env=hub.env)
    assert not hub.faults and times[1] - times[0] >= 2
    assert hub.repos["maker/files"] == {"private": True, "files": contents(files), "commits": 1}


@pytest.mark.parametrize("transfer", ["lfs", "xet"])
def test_after_a_crash_finished_files_are_not_sent_again(writable_hub, files, transfer):
    hub, writable_hub.transfer = writable_hub, transfer
    hub.faults = [("/batch", lambda answer: answer()), ("/batch", lambda answer: process.kill() or answer())]
    process = subprocess.Popen(driver.command("publish", files), env={**os.environ, **hub.env})
    assert process.wait() == -9 and not hub.repos["maker/files"]["files"] and hub.objects
    hub.requests.clear()
    driver.results("publish", files, env=hub.env)
    assert hub.repos["maker/files"]["files"] == contents(files)
    assert hub.count("/put/|/xorbs/") == {"lfs": 3, "xet": 2}[transfer]


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ([], {"HF_TOKEN": ""}, "needs a Hub token"),
        ([], {"HF_TOKEN": "hf_anotherMadeUpToken"}, "401"),
        (["--repository=a/b--c"], {}, "not a repository's name"),
        (["--format=gguf"], {}, "are for a run"),
    ],
)
def test_refusals_name_their_cause_and_no_token(writable_hub, files, options, env, message):
    done = driver.run("publish", files, *options, env={**writable_hub.env, **env})
    assert done.returncode == 2 and message in done.stderr and "hf_a" not in done.stderr
    assert not writable_hub.repos
