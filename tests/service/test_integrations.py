"""The API document, events, webhooks, replicas, telemetry and outside servers."""

import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trustme
from cloudevents.http import from_http
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from standardwebhooks import Webhook

import driver
from cluster import Api, Cluster, free_port, until
from runs import LONG_RUN, Runs


def test_the_document_is_current_and_its_page_needs_nothing_from_outside(shared):
    served, kept = httpx.get(f"{shared.api.url}/openapi.json").text, driver.ROOT / "openapi/luthier.json"
    assert served == kept.read_text(), "run: luthier openapi > openapi/luthier.json"
    document = json.loads(served)
    assert set(re.findall(r'"#/components/schemas/(\w+)"', served)) <= document["components"]["schemas"].keys()
    page = httpx.get(f"{shared.api.url}/docs", follow_redirects=True)
    assets = [page.url.join(link) for link in re.findall(r'(?:src|href)="([^"]+)"', page.text)]
    assert assets and all(asset.port == shared.port and httpx.get(asset).is_success for asset in assets)


@pytest.mark.parametrize("resource", ["webhooks", "the rest"])
def test_schemathesis_finds_no_server_error_and_no_reply_that_breaks_the_document(start, project, resource):
    cluster = start(HF_HUB_OFFLINE="1")
    api, parameters = cluster.api, {}
    # Webhooks are fuzzed where no event ever happens, so that no made-up address is called.
    choice = [f"--{'include' if resource == 'webhooks' else 'exclude'}-tag=webhooks"]
    if resource != "webhooks":
        experiment = api.get(f"experiments/{Runs(api, project).finish({'data.validation': 0.2})}")
        parameters = {"experiments": experiment["id"], "datasets": experiment["recipe"]["data"]["train"]}
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = ["schemathesis", "run", f"{api.url}/openapi.json", "-H", f"Authorization: Bearer {api.key}", "--seed=1"]
    command += [f"--checks={checks},response_headers_conformance,ignored_auth", "-n25", "--generation-database=none"]
    command += [
        "--suppress-health-check=all",
        "--exclude-operation-id=follow_experiment",
        "--exclude-operation-id=revoke_key",
        # It would call made-up addresses.
        "--exclude-operation-id=import_dataset",
    ]
    # Once with made-up ids, and once with real ones for everything but deleting.
    real = "".join(
        f'[[operations]]\ninclude-path-regex = "/{name}/"\nparameters = {{ "path.id" = "{id}", ids = "{id}" }}\n'
        for name, id in parameters.items()
    )
    for config, options in [
        (real, ["--exclude-method=DELETE", "--phases=fuzzing"]),
        ("", ["--phases=coverage,fuzzing"]),
    ]:
        (project.folder / "schemathesis.toml").write_text(config)
        done = subprocess.run(command + choice + options, cwd=project.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr


def test_webhooks_are_signed_cloudevents_that_are_retried_and_never_redirected(shared, api, runs, receiver):
    receiver.replies = [(307, {"Location": "/elsewhere"}), (500, {})]
    [webhook] = api.cli("webhooks", "create", receiver.url, "--event=luthier.experiment.succeeded")
    experiment = runs.finish()
    until(lambda: receiver.events)
    assert [path for path, _, _ in receiver.requests] == ["/hook"] * 3
    for _, headers, body in receiver.requests:
        assert Webhook(webhook["secret"]).verify(body, headers) == receiver.events[0]
        event = from_http(headers, body)
        assert (event["subject"], event.data["status"], event["id"]) == (experiment, "succeeded", headers["webhook-id"])
    [delivery] = until(
        lambda: [item for item in api.cli("webhooks", "deliveries", webhook["id"]) if item["status"] == "delivered"]
    )
    assert delivery["attempts"] == 3 and "secret" not in api.cli("webhooks", "list")[0]

    published = receiver.stream(shared, f"luthier.events.{event['project']}.experiment.")
    assert [event["type"].split(".")[-1] for event in published] == ["queued", "running", "checkpoint", "succeeded"]
    manual = (driver.ROOT / "docs/events.md").read_text()
    listed = api.http.post("webhooks", json={"url": receiver.url, "events": ["?"]}).json()["detail"]
    assert all(f"`{kind}`" in manual for kind in re.findall(r"luthier\.[\w.]+", listed))


def test_replicas_share_the_work_and_stop_cleanly(start, project, unbroken):
    cluster = start("--no-worker")
    datasets = [cluster.serve("datasets") for _ in range(2)]
    urls = {"datasets_url": ",".join(url for _, url in datasets)}
    experiments = [cluster.serve("experiments", **urls) for _ in range(2)]
    urls["experiments_url"] = ",".join(url for _, url in experiments)
    gateway, url = cluster.serve("gateway", **urls)
    api = Api(url, cluster.api.key)
    runs = Runs(api, project)
    cluster.worker("worker", url=url)
    experiment = runs.submit(LONG_RUN)
    runs.saved(experiment)
    with ThreadPoolExecutor() as pool:
        live = pool.submit(list, api.updates(experiment))
        for process, _ in (datasets[0], experiments[0]):
            process.terminate()
            assert process.wait() == 0
        assert all(api.upload("a.csv", b"a,b\n1,2")["status"] == "ready" for _ in range(4))
        assert runs.assert_same_as(experiment, unbroken())["attempts"] == 1
    assert live.result() == list(cluster.api.updates(experiment))

    key = cluster.api.post("keys", {"name": "a", "role": "viewer"})
    Api(url, key["key"]).get("workers")
    cluster.api.cli("keys", "revoke", key["id"])
    until(lambda: Api(url, key["key"]).http.get("workers").status_code == 401)
    gateway.send_signal(signal.SIGINT)
    assert gateway.wait() == 0


def test_a_request_s_id_is_in_every_service_s_log_and_metrics_parse(shared, api):
    headers = {"X-Request-Id": "trace-me"}
    recipe = {"task": "chat", "model": "a/b", "data": {"train": "ds_0"}}
    assert api.http.post("experiments", json=recipe, headers=headers).headers["X-Request-Id"] == "trace-me"
    api.http.post("publications", json={"artifact": "art_0", "secret": "absent"}, headers=headers)
    api.http.post("artifacts", json={"kind": "card", "experiment": "exp_0"}, headers=headers)
    services = {"gateway": f"127.0.0.1:{shared.port}"} | shared.running()["services"]
    for name, address in services.items():
        lines = driver.read_lines(shared.data / f"logs/{name}.log")
        assert name == "trainer" or any(line.get("request_id") == "trace-me" for line in lines)
        text = httpx.get(f"http://{address}/metrics", headers=shared.api.http.headers).text
        assert "luthier_http_request_seconds" in {family.name for family in text_string_to_metric_families(text)}
    assert httpx.get(f"{api.url}/metrics", headers=api.http.headers).status_code == 403


def test_outside_servers_are_used_with_verified_tls(start, project, tmp_path, settings):
    authority, port, nats_port = trustme.CA(), free_port(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    # Another platform makes the database, which is then served as an outside one would be.
    maker = start("--no-worker", name="maker")
    maker.sql("CREATE USER team PASSWORD 'sesame'")
    maker.sql("CREATE DATABASE team OWNER team")
    maker.__exit__()
    data = maker.data / "postgres/data"
    pem, owner = data / "server.pem", data.stat()
    pem.touch(0o600)
    pem.write_bytes(authority.issue_cert("localhost").private_key_and_cert_chain_pem.bytes())
    os.chown(pem, owner.st_uid, owner.st_gid)
    (data / "pg_hba.conf").write_text("hostssl team team 127.0.0.1/32 scram-sha-256\n")

    postgres, nats = (driver.run("up", "--locate", name).stdout.strip() for name in ("postgres", "nats-server"))
    unpacked = postgres.split("/usr/lib/")[0]
    options = ["ssl=on", f"ssl_cert_file={pem}", f"ssl_key_file={pem}", "listen_addresses=127.0.0.1", f"port={port}"]
    postgres = [postgres, "-D", data, *(f"--{option}" for option in [*options, "unix_socket_directories="])]
    if os.geteuid() == 0:
        account = [
            f"--reuid={owner.st_uid}",
            f"--regid={owner.st_gid}",
            "--clear-groups",
            "--securebits=+no_setuid_fixup",
        ]
        postgres = ["setpriv", *account, "--inh-caps=+dac_override", "--ambient-caps=+dac_override", *postgres]
    nats = [nats, "-a", "127.0.0.1", "-p", str(nats_port), "-js", "-sd", tmp_path, "--user=team", "--pass=s@me"]
    nats += ["--tls", "--tlscert", pem, "--tlskey", pem]
    env = os.environ | {"LD_LIBRARY_PATH": f"{unpacked}/usr/lib/x86_64-linux-gnu"}
    servers = [subprocess.Popen(command, cwd="/", env=env) for command in (postgres, nats)]
    urls = {
        "LUTHIER_DATABASE_URL": f"postgres://team:sesame@localhost:{port}/team?sslmode=verify-full",
        "LUTHIER_NATS_URL": f"tls://team:s%40me@localhost:{nats_port}",
    }
    try:
        with Cluster(tmp_path / "team", env=settings | urls | {"LUTHIER_CA_FILE": str(tmp_path / "ca.pem")}) as cluster:
            assert cluster.running()["processes"].keys() == {
                "gateway",
                "experiments",
                "datasets",
                "artifacts",
                "hub",
                "trainer",
            }
            Runs(cluster.api, project).finish()
            until(lambda: httpx.get(f"{cluster.api.url}/readyz").json()["checks"]["nats"])
            del cluster.env["LUTHIER_CA_FILE"]
            with pytest.raises(RuntimeError, match="UnknownIssuer") as refusal:
                cluster.serve("datasets")
            assert "sesame" not in str(refusal.value)
    finally:
        for server in servers:
            server.send_signal(signal.SIGINT)
            server.wait()


def test_a_schema_from_a_later_release_is_refused(start):
    cluster = start("--no-worker")
    cluster.sql("INSERT INTO datasets.datasets_migrations VALUES (99, 'later', '2030-01-01T00:00:00Z', '1')")
    with pytest.raises(RuntimeError, match="V99__later"):
        cluster.serve("datasets")
