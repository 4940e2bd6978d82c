"""Datasets on the platform, and every source, from there and from the command line."""

import csv
import io
import json

import pytest

import driver
import s3
from cluster import until
from fake_sources import AZURE_KEY, HUB_TOKEN, KAGGLE_KEY, WEB_TOKEN, Sources
from runs import Runs

PAIRS = [{"prompt": f"the neck {number}", "answer": "yes " * 100} for number in range(5000)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def imported(api, dataset):
    return until(lambda: (state := api.get(f"datasets/{dataset['id']}"))["status"] != "importing" and state)


@pytest.fixture
def sources(tmp_path):
    with Sources() as sources, s3.moto(tmp_path) as port:
        bucket = s3.bucket_at(port)
        # More than a page of keys comes first.
        for name, content in [*((f"set/a{n}.png", b"") for n in range(1001)), *sources.files.items()]:
            bucket.put_object(Key=name, Body=content)
        keys = {"AWS_ACCESS_KEY_ID": s3.ACCESS, "AWS_SECRET_ACCESS_KEY": s3.SECRET}
        sources.credentials |= {**keys, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        yield sources


def test_every_source_gives_the_same_rows_here_and_on_the_platform(start, sources, tmp_path, project, model):
    (folder := tmp_path / "allowed/set").mkdir(parents=True)
    for name, content in sources.files.items():
        (folder.parent / name).write_bytes(content)
    cluster = start("--allow-network=127.0.0.1", LUTHIER_ALLOW_FOLDER=f"{model},{folder.parent}", **sources.endpoints)
    api, env = cluster.api, sources.endpoints | sources.credentials
    api.cli("secrets", "set", "all", input="\n".join(f"{name}={value}" for name, value in sources.credentials.items()))
    train, test = sources.rows[:6], sources.rows[6:]
    for place, rows in [
        ([f"{sources.url}/web/set/test.jsonl?signature=hidden"], test),
        ([f"{sources.url}/private/set/test.jsonl"], test),
        ([f"s3://{s3.BUCKET}/set"], train),
        ([f"s3://{s3.BUCKET}/set/test.jsonl"], test),
        (["az://container/set/"], train),
        (["kaggle://maker/rows"], train),
        (["kaggle://maker/rows", "--split=test"], test),
        (["--hub=maker/plain"], train),
        (["--hub=maker/carded", "--subset=all", "--split=held"], test),
        (["--hub=maker/carded", "--subset=one"], test),
        ([folder], train),
    ]:
        assert driver.results("data", "show", *place, env=env) == rows, place
        [dataset] = api.cli("datasets", "import", *place, "--secret=all")
        assert api.cli("datasets", "rows", dataset["id"]) == rows, place
    assert (
        "set `subset` to one of all, one"
        in api.attempt("datasets", "import", "--hub=maker/carded", "--secret=all").stderr
    )
    assert "credentials" in api.attempt("datasets", "import", "kaggle://maker/rows").stderr
    assert not any(
        headers["Authorization"] == WEB_TOKEN for _, path, headers in sources.requests if "private" not in path
    )
    shown = json.dumps(api.items("datasets")) + "".join(log.read_text() for log in (cluster.data / "logs").iterdir())
    assert not any(secret in shown for secret in [HUB_TOKEN, KAGGLE_KEY, AZURE_KEY, WEB_TOKEN, s3.SECRET, "hidden"])

    settings = {"data.train": {"hub": "maker/plain"}, "data.validation": {"hub": "maker/plain"}}
    local, runs = project.train(settings, env=env), Runs(api, project)
    runs.assert_same_as(runs.finish(settings, "--secret=all"), local)
    # What has not changed is not fetched again.
    sources.requests.clear()
    project.train(settings, "again", env=env)
    runs.submit(settings, "--secret=all")
    assert sources.requests and not any("/resolve/" in path for _, path, _ in sources.requests)


def test_an_import_reaches_only_what_an_admin_allowed(start, tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    (tmp_path / "outside.csv").write_text("a,b\n1,2")
    (allowed / "link.csv").symlink_to(tmp_path / "outside.csv")
    api = start("--no-worker", "--allow-network=127.0.0.2", LUTHIER_ALLOW_FOLDER=str(allowed)).api
    with Sources() as closed, Sources("127.0.0.2") as opened:
        api.http.put("secrets/s3", json={"value": f"AWS_ENDPOINT_URL={closed.url}"}).raise_for_status()
        urls = [f"{closed.url}/web/set/test.jsonl", f"http://localhost:{closed.server_port}/web/set/test.jsonl"]
        for url in [*urls, *(f"{opened.url}/moved/?to={url}" for url in urls), "s3://bucket/a.csv"]:
            assert "private address" in api.http.post("datasets/import", json={"from": url, "secret": "s3"}).text, url
        assert closed.requests == []
    for path in [allowed, allowed / "link.csv", allowed / "../outside.csv", tmp_path / "absent", "outside.csv"]:
        assert "--allow-folder" in api.http.post("datasets/import", json={"from": str(path)}).text, path
    assert api.items("datasets") == []


def test_rows_are_paged_and_searched_and_insight_is_as_on_the_command_line(api, tmp_path, model):
    file = driver.write_lines(tmp_path / "a.jsonl", [*PAIRS, {"prompt": "=ÉTÉ\0", "answer": "@a"}])
    [dataset] = api.cli("datasets", "upload", file)
    rows = api.items(f"datasets/{dataset['id']}/rows", limit=700)
    assert [row["cells"] for row in rows] == driver.read_lines(file) and rows[-1]["line"] == dataset["rows"] == 5001
    assert rows[0]["sample"]["messages"][0] == {"role": "user", "content": "the neck 0"}
    assert len(api.items(f"datasets/{dataset['id']}/rows", search="NECK 49", limit=10)) == 111
    done = api.attempt("datasets", "rows", dataset["id"], "--search=été", "--csv")
    assert list(csv.reader(io.StringIO(done.stdout)))[1] == ["'=ÉTÉ\0", "'@a"]
    options = ["--model", model, "--max-length=115"]
    assert api.cli("datasets", "inspect", dataset["id"], *options) == driver.results("data", "inspect", file, *options)


def test_bad_rows_fail_an_import_until_it_is_read_anew(api, runs):
    failed = api.upload("a.csv", b"prompt,answer\nthe neck,yes\na,\nb,c,d\nno,no\n")
    assert failed["status"] == "failed" and "2 of 4 rows" in failed["error"]
    bad = api.items(f"datasets/{failed['id']}/bad-rows", limit=1)
    assert sorted((row["line"], row["field"] or "") for row in bad) == [(3, "answer"), (4, "")]
    assert "2 of 4 rows" in api.attempt(*runs.arguments({"data.train": failed["id"]})).stderr
    [ready] = api.cli("datasets", "combine", failed["id"], "--skip-bad-rows")
    api.cli("datasets", "delete", failed["id"])
    assert (ready["rows"], ready["bad_rows"]) == (2, 2)
    assert "skipped 2 of 4 rows" in runs.log(runs.finish({"data.train": ready["id"]}))


def test_datasets_are_addressed_by_content_combined_and_mixed(api, runs, project, tmp_path):
    first, again = (api.upload(name, lines(PAIRS[:6])) for name in ("a.jsonl", "b.jsonl"))
    assert first == again
    odd = driver.write_lines(tmp_path / "odd.jsonl", [{"q": f"no {number}", "a": "no"} for number in range(3)])
    [unknown], [mapped] = (
        api.cli("datasets", "upload", odd),
        api.cli("datasets", "upload", odd, "--columns=prompt=q,answer=2"),
    )
    assert (unknown["status"], unknown["shape"], mapped["shape"]) == ("ready", None, "chat")
    [both] = api.cli("datasets", "combine", first["id"], mapped["id"], f"validation={mapped['id']}:train")
    assert both["splits"] == [{"name": "train", "rows": 9}, {"name": "validation", "rows": 3}]
    assert api.get(f"datasets/{both['id']}/insight")["splits"][1]["overlap"]["rows"] == 3
    api.cli("datasets", "download", both["id"], "--output", tmp_path / "both")
    assert (tmp_path / "both/validation/odd.jsonl").read_bytes() == odd.read_bytes()

    own = {"from": odd, "weight": 1, "columns": {"prompt": "q", "answer": "a"}}
    local = {"data.train": [{"from": project.write_rows(PAIRS[:6]), "weight": 1}, own], "data.max_length": 32}
    remote = {"data.train": [{"from": first["id"], "weight": 1}, {"from": mapped["id"], "weight": 1}]}
    for settings in [local, local | remote]:
        runs.assert_same_as(runs.finish(settings), project.train(local))
    assert "no split `dev`" in api.attempt(*runs.arguments({"data.train": {"from": both["id"], "split": "dev"}})).stderr
    experiment = runs.finish({"data.train": both["id"], "data.validation": both["id"], "data.max_length": 32})
    assert len(api.items(f"experiments/{experiment}/predictions")) == 3


def test_an_import_outlives_its_service_and_its_database(start):
    cluster = start("--no-worker")
    api = cluster.api
    # A lock holds the import back at its last step, until the service is killed.
    with cluster.locked("datasets.outbox"):
        dataset = api.upload("a.jsonl", lines(PAIRS))
        assert dataset["status"] == "importing"
        cluster.kill("datasets")
    cluster.kill("postgres")
    assert imported(api, dataset)["rows"] == len(PAIRS)
    until(lambda: api.http.delete(f"datasets/{dataset['id']}").is_success)
    assert cluster.sql("SELECT * FROM datasets.contents") == []
