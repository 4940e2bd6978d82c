"""The commands as users meet them: messages for bad input, chat, and moved binaries."""

import json
import math
import shutil
import subprocess
import sys

import pytest

import driver
import reference


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"training.learning_rte": 1}, "did you mean `training.learning_rate`?"),
        ({"data.train": "absent.csv"}, "absent.csv: No such file"),
        ({"data.columns.answer": "reply"}, "data.columns.answer: no such column; the file has `messages`"),
        ({"data.max_length": 513}, "past the model's context of 512"),
        ({"data.limit": 1, "data.validation": 0.1}, "set `data.validation: none`"),
        ({"model": "./absent"}, "neither a folder nor a Hub id"),
        ({"resources.device": "cuda:99"}, "`cuda:99` was asked for"),
    ],
)
def test_bad_settings_get_one_message_and_leave_nothing(project, settings, message):
    done = project.attempt(settings)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and message in done.stderr
    assert not (project.folder / "run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no rows"),
        (b'{"prompt": "a", "answer": "b"}\n{"prompt": ', "line 2"),
        (b'{"prompt": "caf\xc3\xa9", "answer": "b"}\n{"prompt": "\xff"}', "line 2: it has bytes that are not UTF-8"),
        (b'{"prompt": "a", "answer": ""}', "line 1, `answer`: an answer is empty"),
        (b'{"text": "a"}', "`task: text`"),
        ('{"prompt": "Żółć", "answer": "Łódź"}'.encode("cp1250"), "line 1 has `¯` if the file is windows-1252"),
    ],
)
def test_bad_data_names_the_cause_and_the_place(project, content, message):
    (project.folder / "rows.jsonl").write_bytes(content)
    done = project.attempt()
    assert done.returncode == 2 and "rows.jsonl" in done.stderr and message in done.stderr


def test_a_folder_of_other_files_is_not_trained_into(project):
    done = project.attempt(name=".")
    assert done.returncode == 2 and "is not a run" in done.stderr


def test_a_model_too_large_for_memory_is_refused_before_it_loads(project, tiny):
    # A sparse file: 400 GB of weights that take no room.
    folder = shutil.copytree(tiny("gpt2"), project.folder / "huge")
    raw = (folder / "model.safetensors").read_bytes()
    header, end = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")]), 0
    del header["__metadata__"]
    for tensor in header.values():
        tensor["shape"] = [size * 1024 if size in (64, 192, 256) else size for size in tensor["shape"]]
        tensor["data_offsets"] = [end, end := end + 4 * math.prod(tensor["shape"])]
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    reference.edit_json(folder / "config.json", n_embd=1 << 16)
    for done in (
        project.attempt({"model": folder, "lora": "none"}, timeout=60),
        driver.run("chat", folder, "--prompt=a"),
    ):
        assert done.returncode == 1 and "not enough memory" in done.stderr


def test_chat_learns_an_answer_stops_streams_and_remembers(project):
    answer = "the maple rings 日本語 loud. soft"
    project.write_rows([{"prompt": "spruce", "answer": answer}])
    run = project.train({"lora": "none", "training.steps": 120, "data.system_prompt": "be a fret"})

    def chat(*options):
        return driver.results("chat", run, "--prompt=spruce", *options)[0]

    assert driver.run("chat", run, "--prompt=spruce").stdout == answer + "\n"
    assert (chat()["finish"], chat("--max-new-tokens=2")["finish"]) == ("stop", "length")
    assert chat("--stop=ud. s", "--stop=rings!")["text"] == "the maple rings 日本語 lo"
    assert chat("--system=no")["prompt_tokens"] < chat()["prompt_tokens"]
    hot = ["--temperature=5", "--max-new-tokens=30"]
    assert chat(*hot, "--seed=1")["text"] == chat(*hot, "--seed=1")["text"] != chat(*hot, "--seed=2")["text"]
    assert chat(*hot, "--top-k=1")["text"] == chat(*hot, "--top-p=1e-6")["text"] == answer

    first, second, cleared = driver.results(
        "chat", run, "--max-new-tokens=30", input="spruce\nspruce\n/clear\nspruce\n"
    )
    assert first["prompt_tokens"] == cleared["prompt_tokens"] < second["prompt_tokens"] - first["tokens"]
    for option, message in [("--top-p=0", "top-p"), ("--system=" + "a " * 600, "context is 512")]:
        done = driver.run("chat", run, "--prompt=a", option)
        assert done.returncode == 2 and message in done.stderr


def test_a_fully_trained_run_can_be_the_next_base(project):
    first = project.train({"lora": "none", "training.steps": 20}, "first")
    second = project.train({"model": first}, "second")
    assert reference.summary(second)["first_loss"] < reference.summary(first)["first_loss"] - 0.5


def test_moved_binaries_run_with_no_environment(project):
    for name in ("luthier", "luthier-engine"):
        shutil.copy(driver.BINARIES / name, project.folder)
    done = subprocess.run([project.folder / "luthier", *project.arguments(), "--json"], env={}, capture_output=True)
    assert json.loads(done.stdout) == reference.summary(project.folder / "run")


def test_the_gpu_check_passes_its_rehearsal():
    options = ["--rehearse", "--architectures=qwen3", "--runs=1", "--steps=4", "--batch-size=2", "--words=40"]
    done = subprocess.run(
        [sys.executable, driver.ROOT / "bench/gpu_check.py", *options], capture_output=True, text=True
    )
    assert done.returncode == 0 and "Luthier / the faster peer" in done.stdout, done.stdout + done.stderr
