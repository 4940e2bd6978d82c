"""Files as people have them, against the libraries that wrote them; and what a run makes of them."""

import csv
import datetime
import gzip
import json
import os
import random
import resource
import subprocess
import zipfile
from collections import Counter

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from transformers import PreTrainedTokenizerFast

import driver
import reference
from random_models import conversations, make_model, make_tokenizer

# Also known faults 27 and 32.
ROWS = [
    {"prompt": "Où est le café préféré de l'été ?", "answer": 'Très "près",\nà côté du marché.'},
    *({"prompt": word, "answer": word} for word in ["NA", "null", "None", "N/A", "007", "1e3", " a\tb "]),
]


def show(*arguments):
    return driver.results("data", "show", *arguments)


def inspect(*arguments):
    return driver.results("data", "inspect", *arguments)[0]


def refusal(*arguments):
    done = driver.run(*arguments)
    assert done.returncode == 2, done.stderr
    return done.stderr


def write_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return path


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_every_format_and_packing_gives_the_same_rows(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    table = [["My rows"], [], [None, *ROWS[0]], *([None, *row.values()] for row in ROWS)]
    files = [tmp_path / "a.parquet", write_workbook(tmp_path / "a.XLSX", Notes=[["Hello"]], Rows=table)]
    files += [driver.write_lines(tmp_path / name, ROWS) for name in ("a.jsonl", "a.json", "lines.txt", "bare")]
    files += [write_csv(tmp_path / f"{name}.CSV", ROWS, name, delimiter=";") for name in ("utf-8-sig", "cp1252")]
    files += [write_csv(tmp_path / "excel.txt", ROWS, "utf-16", delimiter="\t")]
    for file in files:
        content, packed = file.read_bytes(), [file.with_name(f"{file.name}.{end}") for end in ("gz", "zst", "zip")]
        packed[0].write_bytes(gzip.compress(content[:9]) + gzip.compress(content[9:]))
        packed[1].write_bytes(zstandard.compress(content))
        write_zip(packed[2], {f"in/{file.name}": content, "__MACOSX/._a.csv": b"\0", "README.md": "About"})
        for path in [file, *packed[: 3 if file.suffix else 2]]:
            assert show(path) == ROWS, path.name


def test_a_sheet_shows_its_cells_as_a_spreadsheet_does(tmp_path):
    row = ["a", 7, 0.1 + 0.2, True, datetime.date(2026, 3, 1)]
    path = write_workbook(tmp_path / "a.xlsx", One=[["text", *"bcde"], row], Two=[["text"], ["b"]])
    workbook = openpyxl.load_workbook(path)
    workbook["One"]["B2"].number_format = "000"
    workbook.save(path)
    assert "`One`, `Two`" in refusal("data", "show", path)
    assert list(show(path, "--sheet=one")[0].values()) == ["a", "007", "0.3", "TRUE", "2026-03-01"]


def test_merged_cells_count_in_each_row_and_a_formula_needs_its_value(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", One=[["system", "text"], ["s", "a"], [None, "b"], [None, "c"]])
    workbook = openpyxl.load_workbook(path)
    workbook["One"].merge_cells("A2:A3")
    workbook.save(path)
    assert [row["system"] for row in show(path)] == ["s", "s", ""]
    workbook["One"]["B4"] = "=B3"
    workbook.save(path)
    assert "line 4 has a formula with no saved value" in refusal("data", "show", path)


def test_no_file_of_a_folder_is_lost_or_turned_round(tmp_path):
    (tmp_path / "a.csv").write_text("en,de\nHello,Hallo")
    (tmp_path / "license_faq.csv").write_text("de,en\nDanke,Thanks")
    assert [row["source"] for row in show(tmp_path, "--assembled")] == ["Hello", "Thanks"]
    (tmp_path / "b.jsonl.bz2").write_bytes(b"BZh")
    assert "b.jsonl.bz2: this format" in refusal("data", "show", tmp_path)


def test_folders_and_archives_have_named_splits(tmp_path, project):
    members = {"train-0.jsonl": ROWS[:3], "train-1.jsonl": ROWS[3:], "test.jsonl": ROWS[:2]}
    (folder := tmp_path / "set").mkdir()
    written = {name: driver.write_lines(folder / name, rows).read_text() for name, rows in members.items()}
    for place in [folder, write_zip(tmp_path / "set.zip", written)]:
        assert (show(place), show(place, "--split=test")) == (ROWS, ROWS[:2])
        splits = inspect(place)["splits"]
        assert [(s["name"], s["rows"], s["overlap"]["rows"]) for s in splits] == [("train", 8, 0), ("test", 2, 2)]
        rows = project.tokens({"data.train": place, "data.validation": place})
        assert Counter(row["split"] for row in rows) == {"train": 8, "validation": 2}


def test_parallel_text_keeps_its_lines_or_is_refused(tmp_path):
    """Known fault 32."""
    source, target = tmp_path / "a.en", tmp_path / "a.de"
    source.write_bytes("one\u2029two\x85\r\nthree\rfour\x0c\n\n".encode())
    target.write_bytes(b"eins\ndrei")
    pairs = [{"source": "one\u2029two\x85", "target": "eins"}, {"source": "three\rfour\x0c", "target": "drei"}]
    assert show(source, "--target", target) == pairs
    target.write_text("eins\nzwei\ndrei\n")
    assert "a.en: it has 2 lines, but a.de has 3" in refusal("data", "show", source, "--target", target)


def test_bad_rows_are_all_named_and_skipping_them_is_a_choice(project):
    """Known faults 29, 30 and 31."""
    image = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "a.png"}}]

    def row(number, parent=None, prompt="the neck", answer="yes"):
        return {"id": number, "parent_id": parent, "instruction": prompt, "output": answer}

    good = [row(1, answer={"a": [1]}), row(2, 1, image[:1])]
    file = project.write_rows(
        [*good, row(3, 3), row(4, 5), row(5, 4), row(6, 99), row(7, None, image), row(8, answer="")]
    )
    file.write_text(file.read_text() + "{oops\n")
    found = {row["line"]: (row["field"], row["reason"]) for row in driver.results("data", "bad-rows", file)}
    expected = [*[("parent_id", "cycle")] * 3, ("parent_id", "orphan"), ("instruction", "image_url")]
    for line, (field, word) in enumerate([*expected, ("output", "empty"), (None, "JSON")], 3):
        assert found[line][0] == field and word in found.pop(line)[1]
    done = project.attempt()
    assert not found and done.returncode == 2 and "7 of 9 rows" in done.stderr
    assert all(f"line {line}" in done.stderr for line in range(3, 10))
    assert [row["line"] for row in project.tokens({"data.bad_rows": "skip"})] == [1, 2]
    assert show(file, "--assembled", "--skip-bad-rows")[0]["messages"][1]["content"] == '{"a":[1]}'


def test_empty_answers_lead_to_training_on_the_text(project, tiny):
    """Known fault 28."""
    file = write_csv(project.folder / "a.csv", [{"prompt": f"the neck {n}", "answer": ""} for n in range(3)])
    message = project.attempt({"data.train": file}).stderr
    assert "lines 2, 3, 4, `answer`" in message and "`task: text` and `data.columns: {text: prompt}`" in message
    run = project.train({"data.train": file, "task": "text", "data.columns.text": "prompt", "data.validation": 0.3})
    assert reference.summary(run)["train_loss"] < reference.summary(run)["first_loss"]
    [prediction] = driver.read_lines(run / "predictions.jsonl")
    assert (prediction["input"] + prediction["target"]).startswith("the neck ")


def test_one_long_text_is_learned_whole_and_its_tail_is_held_out(project, tiny, tmp_path):
    text = "".join(f"the neck {number} rings\n" for number in range(300))
    (file := tmp_path / "a.txt").write_text(text)
    rows = project.tokens({"task": "text", "data.train": file, "data.max_length": 50, "data.validation": 0.2})
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny("llama"))
    learned = [rows[0]["input_ids"][0]] + [label for row in rows for label in row["labels"][1:]]
    assert learned == [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    assert sum(row["split"] == "validation" for row in rows) == round(len(rows) / 5)
    driver.results("data", "split", file, "--validation=0.2", "--output", tmp_path / "out")
    head, tail = ((tmp_path / "out" / name).read_text() for name in ("train.txt", "validation.txt"))
    assert head + tail == text and head.endswith("\n") and abs(len(tail) / len(text) - 0.2) < 0.01


def test_a_mix_has_its_weights(project):
    other = write_csv(project.folder / "b.csv", [{"q": "no", "a": "no"}, {"q": "yes", "a": "yes"}])
    mixed = [
        {"from": project.folder / "rows.jsonl", "weight": 3},
        {"from": other, "weight": 1, "columns": {"prompt": "q", "answer": "a"}},
    ]
    counts = Counter(json.dumps(row) for row in project.tokens({"data.train": mixed}))
    assert sorted(counts.values()) == [1] * 18 + [3, 3]


def test_tokens_are_made_once_for_the_same_data_and_format(project, tiny, tmp_path):
    env = {"LUTHIER_CACHE_DIR": str(tmp_path / "cache")}

    def was_cached(**settings):
        return driver.results("data", "prepare", project.recipe, *driver.assignments(settings), env=env)[0][
            "was_cached"
        ]

    run = project.train(env=env)
    assert was_cached() and was_cached(**{"data.validation": 0.5, "training.seed": 7})
    base = make_model(tmp_path / "base", tokenizer=make_tokenizer(sentencepiece=True))
    assert not any(
        was_cached(**{key: value})
        for key, value in [("data.max_length", 20), ("data.system_prompt", "a"), ("model", base)]
    )
    for stored in (tmp_path / "cache").glob("tokens/*/rows"):
        stored.write_bytes(bytes(stored.stat().st_size))
    assert "damaged" in project.attempt(name="damaged", env=env).stderr
    assert reference.summary(project.train(name="again", env=env))["train_loss"] == reference.summary(run)["train_loss"]
    project.write_rows(conversations(18)[::-1])
    assert not was_cached()
    assert "holds other files" in project.attempt(env={"LUTHIER_CACHE_DIR": str(tmp_path)}).stderr


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2", "metaspace", "llama 2", "qwen"])
def test_remembered_words_give_the_tokenizer_s_own_ids(project, pretrained, name):
    folder = project.folder / "base"
    if name in ("metaspace", "llama 2"):
        make_model(folder, tokenizer=make_tokenizer(sentencepiece=True))
    else:
        folder.mkdir()
        for file in pretrained("distilgpt2" if name == "qwen" else name).glob("*.json"):
            (folder / file.name).write_bytes(file.read_bytes())
    if name == "llama 2":
        steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        reference.edit_json(
            folder / "tokenizer.json", normalizer={"type": "Sequence", "normalizers": steps}, pre_tokenizer=None
        )
    if name == "qwen":
        from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

        steps = [{"type": "Split", "pattern": {"Regex": PRETOKENIZE_REGEX}, "behavior": "Isolated", "invert": False}]
        steps += [{"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}]
        reference.edit_json(
            folder / "tokenizer.json",
            normalizer={"type": "NFC"},
            pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
        )
    pieces = [*"    \n\r\t\xa0\u3000.!'1▁é\u0301日😀", "the", "neck", "'s", "12", "<|im_end|>", "<|endoftext|>", "</s>"]
    generator = random.Random(0)
    texts = ["".join(generator.choices(pieces, k=30)) for _ in range(2000)]
    project.write_rows([{"text": text} for text in texts])
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    rows = project.tokens({"task": "text", "model": folder})
    assert [row["input_ids"][:-1] for row in rows] == tokenizer(texts)["input_ids"]


def test_what_is_built_to_exhaust_is_refused_in_bounded_memory(tmp_path):
    line = b'{"text": "' + b"a" * 4000 + b'"}\n'
    (tmp_path / "bomb.jsonl.zst").write_bytes(zstandard.compress(line * 100_000))
    write_zip(tmp_path / "bomb.zip", {"a.jsonl": bytes(400 << 20)})
    write_zip(tmp_path / "escape.zip", {"../a.csv": "a,b\n1,2"})
    (tmp_path / "deep.json").write_text("[" * 10**6)
    for name in ("endless.csv", "endless.jsonl", "endless.txt"):
        (tmp_path / name).write_bytes(b'{"a": "' * name.endswith("l") + b"a" * (40 << 20))
    causes = {"bomb": "expands past", "escape": "leads outside", "deep": "nested", "endless": "more than 16 MiB"}
    for file in tmp_path.iterdir():
        done = subprocess.run(
            driver.command("data", "inspect", file),
            capture_output=True,
            text=True,
            env={**os.environ, "MALLOC_ARENA_MAX": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (200 << 20, 200 << 20)),
        )
        assert done.returncode == 2 and causes[file.name.split(".")[0]] in done.stderr, (file.name, done.stderr)


def test_insight_counts_what_is_there(project, tiny):
    rows = [{"prompt": "the " * n, "answer": "yes", "kind": "ab"[n % 2], "n": n} for n in [1, 2, 3, 40, 40]]
    file = project.write_rows([*rows, {"prompt": "a", "answer": " "}])
    held = project.write_rows([rows[0] | {"answer": "no"}, {"prompt": "new", "answer": "no"}], "held.jsonl")
    found = inspect(file, "--validation", held, "--skip-bad-rows", "--model", tiny("llama"), "--max-length=30")
    train, validation = found["splits"]
    assert (train["rows"], train["bad_rows"], train["empty_rows"]) == (5, 1, 1)
    assert (train["duplicates"]["examples"], validation["overlap"]["examples"]) == (["rows.jsonl:5"], ["held.jsonl:1"])
    assert [train["words"]["prompt"][key] for key in ("least", "median", "most", "total")] == [1, 3, 40, 86]
    assert train["columns"][2]["commonest"][0] == {"value": "a", "rows": 3}
    assert train["columns"][3]["numbers"] == [1, 17.2, 40]
    lengths = [len(row["input_ids"]) for row in project.tokens({"data.bad_rows": "skip"})]
    assert (found["tokens"]["tokens"]["whole"]["total"], found["tokens"]["cut_share"]) == (sum(lengths), 0.4)
    assert show(file, "--search=THE THE", "--offset=1", "--limit=1") == [rows[2]]


@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [
        ("chat/oasst_first_turns.json", "chat", 333),
        ("chat/oasst_chains.csv", "chat", 686),
        ("chat/oasst_messages.jsonl", "chat", 545),
        ("chat/sharegpt.json", "chat", 500),
        ("chat/short_instructions.json", "chat", 1100),
        ("preference/oasst_preference.jsonl", "preference", 99),
        ("preference/polite_preferences.json", "preference", 1100),
        ("classification/banking77_train.csv", "labels", 10003),
        ("classification/banking77_test.csv", "labels", 3080),
        ("regression/stsb_dev.csv", "scores", 1500),
        ("translation/ntrex.en", "translation", 1997),
        ("pretrain/tinyshakespeare.txt", "text", 1),
    ],
)
def test_real_files_are_recognised_and_lose_nothing(real_data, name, shape, count):
    path = real_data / name
    arguments = [path, "--target", path.with_suffix(".de")] if shape == "translation" else [path]
    found = inspect(*arguments)
    assert (found["shape"], found["splits"][0]["rows"], found["splits"][0]["bad_rows"]) == (shape, count, 0)
    with path.open(encoding="utf-8", newline="") as file:
        expected = {
            ".csv": lambda: list(csv.reader(file))[-count:],
            ".json": lambda: [list(row.values()) for row in json.load(file)],
            ".jsonl": lambda: [list(json.loads(line).values()) for line in file],
            ".txt": lambda: [[file.read()]],
            ".en": lambda: [
                list(pair)
                for pair in zip(*(p.read_bytes().decode().split("\r\n")[:-1] for p in arguments[::2]), strict=True)
            ],
        }[path.suffix]()
    assert [list(row.values()) for row in show(*arguments)] == expected


def test_real_splits_keep_trees_whole_and_labels_in_balance(real_data, tmp_path):
    def split(name):
        driver.results("data", "split", real_data / name, "--validation=0.1", "--output", tmp_path / name[:4])
        return [driver.read_lines(tmp_path / name[:4] / f"{side}.jsonl") for side in ("train", "validation")]

    train, held = ({row["messages"][0]["content"] for row in rows} for rows in split("chat/oasst_chains.csv"))
    assert held and not train & held
    train, held = (Counter(row["labels"][0] for row in rows) for rows in split("classification/banking77_train.csv"))
    assert len(train) == 77 and all(abs(held[label] - (train + held)[label] / 10) <= 1 for label in train)
    assert inspect(real_data / "preference/polite_preferences.json")["splits"][0]["ties"]["rows"] == 6


def test_csv_spectrum(real_data):
    files = sorted((real_data / "conformance/csv-spectrum/csvs").glob("*.csv"))
    assert len(files) == 11
    for file in files:
        assert show(file) == json.loads((file.parents[1] / f"json/{file.stem}.json").read_text())


def test_parquet_testing(real_data):
    def plain(value):
        if isinstance(value, bytes):
            return value.decode()
        return f"{value.isoformat()}Z" if hasattr(value, "isoformat") else value

    files = sorted((real_data / "conformance/parquet").glob("*.parquet"))
    assert len(files) == 15
    for file in files:
        rows = show(file)
        for row, expected in zip(rows, pq.read_table(file).to_pylist(), strict=True):
            for cell, value in zip(row.values(), expected.values(), strict=True):
                assert cell == (pytest.approx(value, rel=1e-7) if isinstance(value, float) else plain(value)), file.name
        if (listed := file.with_name(f"{file.stem}_expect.csv")).exists():
            texts = [["" if cell is None else str(cell) for cell in row.values()] for row in rows]
            assert texts == list(csv.reader(listed.read_text().splitlines()))[1:]
