"""No run is lost, and a resumed run is the same run."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import driver
import reference
from random_models import conversations
from reference import weight_bytes

LONG = {"training.steps": 400, "lora.dropout": 0.1, "data.validation": 0.2, "evaluation.every": 25}


def start(project, settings, hangup=signal.SIG_DFL):
    command = driver.command(*project.arguments(settings))
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, hangup),
    )


def wait_for_step(process, run, step):
    events = run / "events.jsonl"
    while True:
        has_ended = process.poll() is not None
        if events.exists() and f'"step":{step},' in events.read_text():
            return
        assert not has_ended, process.communicate()
        time.sleep(0.002)


def history(run):
    steps = [(event["step"], event["loss"]) for event in driver.events(run, "step")]
    totals = {key: reference.summary(run)[key] for key in ("steps", "tokens", "first_loss", "train_loss", "validation")}
    return steps, driver.events(run, "evaluated"), totals, (run / "predictions.jsonl").read_text()


@pytest.mark.parametrize("changes", [{"training.precision": "auto"}, {"lora": "none"}], ids=["lora", "full"])
def test_sigkill_at_any_moment_gives_the_same_bytes(project, changes):
    """Known faults 14 and 23. A checkpoint at every other step puts many of the kills inside a save."""
    settings = {**LONG, **changes, "training.steps": 150, "training.keep": "best", "resources.threads": 2}
    unbroken, run, chance = project.train(settings, "unbroken"), project.folder / "run", random.Random(0)
    settings["training.checkpoint_every"] = 2
    logs = ""
    for step in [None, None, *range(1, 150, 16), 150]:
        with start(project, settings) as process:
            if step:
                wait_for_step(process, run, step)
            time.sleep(chance.uniform(0, 0.01 if step else 0.3))
            # Either the command alone, whose engine must then follow it, or both at once.
            if process.returncode is None:
                (os.kill if chance.random() < 0.5 else os.killpg)(process.pid, signal.SIGKILL)
            logs += process.communicate()[1]
    assert "resuming" in logs and "damaged" not in logs
    project.train(settings)
    assert weight_bytes(run) == weight_bytes(unbroken)
    assert history(run) == history(unbroken)
    assert not list(run.rglob("*.partial")) and len(list((run / "checkpoints").iterdir())) <= 3


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.killpg, signal.SIGHUP)]
)
def test_ctrl_c_saves_first(project, send, number):
    run = project.folder / "run"
    with start(project, LONG) as process:
        wait_for_step(process, run, 7)
        send(process.pid, number)
        output, _ = process.communicate()
    paused = reference.summary(run)
    assert (process.returncode, paused["status"]) == (130, "paused") and "same command resumes" in output
    assert paused["steps"] == driver.events(run, "step")[-1]["step"]
    trial = driver.run("chat", run, "--prompt=a", "--max-new-tokens=1")
    assert trial.returncode == 0 and "has not finished" in trial.stderr
    assert f"resuming after step {paused['steps']}, exactly" in project.attempt(LONG).stderr
    assert weight_bytes(run) == weight_bytes(project.train(LONG, "unbroken"))


def test_a_hangup_is_ignored_under_nohup(project):
    with start(project, LONG, hangup=signal.SIG_IGN) as process:
        wait_for_step(process, project.folder / "run", 7)
        os.killpg(process.pid, signal.SIGHUP)
        process.communicate()
    assert reference.summary(project.folder / "run")["status"] == "succeeded"


def test_a_checkpoint_does_not_wait_for_the_evaluation(project):
    run = project.train({"data.validation": 0.2, "evaluation.every": 6})
    kinds = [event["type"] for event in driver.read_lines(run / "events.jsonl")]
    assert kinds.index("checkpoint") < kinds.index("evaluated")


def test_a_run_that_failed_with_nothing_saved_takes_a_mended_recipe(project):
    assert project.attempt({"lora": "none", "training.learning_rate": 1e12}).returncode == 1
    assert history(project.train()) == history(project.train({}, "fresh"))


def test_a_killed_engine_is_explained_and_a_second_process_is_kept_out(project):
    settings = {"training.steps": 10**7}
    with start(project, settings) as process:
        try:
            wait_for_step(process, project.folder / "run", 2)
            assert "another process is training" in project.attempt(settings).stderr
            os.kill(int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()), signal.SIGKILL)
            assert "memory ran out" in process.communicate()[1] and process.returncode == 1
        finally:
            process.kill()


def unfinished(project, settings, last_step):
    """A run as it stood after the checkpoint of `last_step`, and its final weights."""
    run = project.train({**settings, "training.checkpoint_every": 1, "training.keep_checkpoints": 99})
    weights = weight_bytes(run)
    shutil.rmtree(run / "model")
    (run / "summary.json").unlink()
    for folder in sorted((run / "checkpoints").iterdir())[last_step:]:
        shutil.rmtree(folder)
    return run, weights


def test_a_damaged_checkpoint_falls_back_to_the_one_before(project):
    """Known fault 23."""
    run, weights = unfinished(project, {}, 4)
    (run / "checkpoints/step-000004/state.json").unlink()
    with (run / "checkpoints/step-000003/optimizer.safetensors").open("r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"!")
    log = project.attempt().stderr
    assert log.count("is damaged") == 2 and "resuming after step 2, exactly" in log
    assert weight_bytes(run) == weights


def test_a_changed_pass_plan_resumes_within_rounding_and_says_so(project):
    run, _ = unfinished(project, {}, 3)
    moved = shutil.move(project.folder / "rows.jsonl", project.folder / "moved.jsonl")
    done = project.attempt({"training.micro_batch_size": 1, "data.train": moved})
    assert done.returncode == 0 and "within rounding: pass_rows was null, now 1" in done.stderr
    assert [event["step"] for event in driver.events(run, "step")] == [1, 2, 3, 4, 5, 6]


def test_checkpoints_come_by_the_clock_and_are_pruned(project):
    """Also known fault 24."""
    settings = {"training.checkpoint_minutes": 1e-9, "training.keep_checkpoints": 1}
    driver.results("train", project.recipe, "--output=./out/", *driver.assignments(settings), cwd=project.folder)
    assert [event["step"] for event in driver.events(project.folder / "out", "checkpoint")] == [1, 2, 3, 4, 5, 6]
    assert [path.name for path in (project.folder / "out/checkpoints").iterdir()] == ["step-000006"]


def test_another_recipe_or_other_data_is_refused_and_changes_nothing(project):
    run = project.train()
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert "already finished" in project.attempt().stderr
    assert "already finished" in driver.run("train", run / "recipe.yaml", "--output", run).stderr
    done = project.attempt({"training.learning_rate": 0.5})
    assert done.returncode == 2 and "training.learning_rate: 0.003, now 0.5" in done.stderr
    project.write_rows(conversations(18, seed=1))
    done = project.attempt()
    assert done.returncode == 2 and "tokens differ" in done.stderr
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_a_failed_save_leaves_the_last_checkpoint_whole(project):
    """Known fault 25."""
    run, weights = unfinished(project, {}, 3)
    done = project.attempt(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)))
    assert done.returncode == 1 and f"cannot write {run}/checkpoints/step-000006" in done.stderr
    assert reference.summary(run)["status"] == "failed" and not list(run.rglob("*.partial"))
    assert weight_bytes(project.train()) == weights


def test_a_small_output_volume_is_refused_before_training(project):
    """Known fault 25."""
    volume = project.folder / "volume"
    volume.mkdir()
    inside = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none "$0" && "$@"',
        volume,
    ]
    if not shutil.which("unshare") or subprocess.run([*inside, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot mount a private volume")
    done = subprocess.run(
        [*inside, *driver.command(*project.arguments(name="volume/run"))], capture_output=True, text=True
    )
    assert done.returncode == 1 and "not enough disk space" in done.stderr and "training" not in done.stderr


def test_a_loss_that_is_not_finite_stops_the_run_with_its_checkpoints_finite(project):
    done = project.attempt({"lora": "none", "training.learning_rate": 1e12, "training.checkpoint_every": 1})
    run = project.folder / "run"
    assert done.returncode == 1 and "finite" in done.stderr and done.stderr.count("error:") == 1
    assert reference.summary(run)["status"] == "failed" and not (run / "model").exists()
    step = json.loads((max((run / "checkpoints").iterdir()) / "state.json").read_text())["progress"]["step"]
    assert all(tensor.isfinite().all() for tensor in reference.checkpoint(run, step).values())
