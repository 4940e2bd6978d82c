"""Stand-ins on loopback for a web server, the Hub's datasets, Kaggle and Azure Blob Storage."""

import base64
import hashlib
import hmac
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

HUB_TOKEN, KAGGLE_KEY, WEB_TOKEN = "hf_madeUpForDatasets", "made-up-kaggle-key", "Bearer made-up-web-token"
AZURE_KEY = base64.b64encode(b"made up for this test").decode()
AZURE_ACCOUNT = f"AccountName=account;AccountKey={AZURE_KEY}"
DATE = "Mon, 04 Jan 2027 12:00:00 GMT"
SIGNED_HEADERS = "Content-Encoding Content-Language Content-Length Content-MD5 Content-Type Date If-Modified-Since"


class Handler(BaseHTTPRequestHandler):
    """Every service has the same files. Each path fails once, a download breaks off midway, and a page has one item."""

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path, self.query = unquote(url.path), dict(parse_qsl(url.query))
        server.requests.append((self.command, path, self.headers))
        if server.first_time("busy", path):
            return self.reply(503, headers={"Retry-After": 0})
        service, _, rest = path[1:].partition("/")
        return getattr(self, service)(rest)

    do_HEAD = do_GET

    def web(self, name):
        return self.file(name)

    def private(self, name):
        return self.file(name) if self.headers["Authorization"] == WEB_TOKEN else self.reply(401)

    def moved(self, _):
        return self.reply(302, headers={"Location": self.query["to"]})

    def hub(self, rest):
        names = sorted(self.server.files)
        if self.headers["Authorization"] != f"Bearer {HUB_TOKEN}":
            return self.reply(401)
        if "/revision/" in rest:
            splits = [{"split": "train", "path": "set/train-*"}, {"split": "held", "path": ["set/test.jsonl"]}]
            configs = [{"config_name": "all", "data_files": splits}, {"config_name": "one", "data_files": "set/test*"}]
            card = {"cardData": {"configs": configs}} if "carded" in rest else {}
            return self.reply(200, json.dumps({"sha": "c" * 40, **card}).encode())
        if "/tree/" in rest:
            page = int(self.query.get("cursor", 0))
            entry = {"type": "file", "path": names[page], "size": len(self.server.files[names[page]])}
            link = {"Link": f'<{self.server.url}/hub/{rest}?recursive=true&cursor={page + 1}>; rel="next"'}
            return self.reply(200, json.dumps([entry]).encode(), link if page + 1 < len(names) else {})
        return self.reply(302, headers={"Location": f"/web/{rest.split('c' * 40 + '/')[1]}"})

    def kaggle(self, rest):
        is_known = self.headers["Authorization"] == "Basic " + base64.b64encode(f"me:{KAGGLE_KEY}".encode()).decode()
        if not is_known or rest != "api/v1/datasets/download/maker/rows":
            return self.reply(403)
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for name, content in self.server.files.items():
                archive.writestr(zipfile.ZipInfo(name), content)
        return self.file("archive.zip", packed.getvalue())

    def azure(self, rest):
        names = [*SIGNED_HEADERS.split(), "If-Match", "If-None-Match", "If-Unmodified-Since", "Range"]
        lines = [self.command, *(self.headers.get(name, "").removeprefix("0") for name in names)]
        lines += sorted(f"{name.lower()}:{value}" for name, value in self.headers.items() if name.startswith("x-ms-"))
        lines += [f"/account{urlsplit(self.path).path}", *(f"{k}:{v}" for k, v in sorted(self.query.items()))]
        signature = base64.b64encode(hmac.digest(base64.b64decode(AZURE_KEY), "\n".join(lines).encode(), "sha256"))
        if self.headers["Authorization"] != f"SharedKey account:{signature.decode()}":
            return self.reply(403)
        if self.query.get("comp") != "list":
            return self.file(rest.partition("/")[2])
        names, page = (
            sorted(n for n in self.server.files if n.startswith(self.query["prefix"])),
            int(self.query.get("marker", 0)),
        )
        content = self.server.files[names[page]]
        facts = {
            "Last-Modified": DATE,
            "Etag": etag(content),
            "Content-Type": "text/plain",
            "Content-Length": len(content),
        }
        properties = "".join(f"<{name}>{value}</{name}>" for name, value in facts.items())
        blob = f"<Blobs><Blob><Name>{names[page]}</Name><Properties>{properties}</Properties></Blob></Blobs>"
        marker = f"<NextMarker>{page + 1 if page + 1 < len(names) else ''}</NextMarker>"
        return self.reply(200, f"<EnumerationResults>{blob}{marker}</EnumerationResults>".encode())

    def file(self, name, content=None):
        if (content := content or self.server.files.get(name)) is None:
            return self.reply(404)
        headers = {"ETag": etag(content), "Last-Modified": DATE}
        if wanted := self.headers["Range"]:
            start = int(wanted.removeprefix("bytes=").split("-")[0])
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
            return self.reply(206, content[start:], headers)
        return self.reply(200, content[: len(content) // 2], headers | {"Content-Length": len(content)})

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def etag(content):
    return f'"{hashlib.sha256(content).hexdigest()}"'


class Sources(ThreadingHTTPServer):
    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), Handler)
        self.url, self.requests, self.seen = f"http://{address}:{self.server_port}", [], set()
        self.rows = [{"prompt": f"the neck {number}", "answer": "yes"} for number in range(9)]
        parts = {
            "set/train-0.jsonl": self.rows[:3],
            "set/train-1.jsonl": self.rows[3:6],
            "set/test.jsonl": self.rows[6:],
        }
        self.files = {name: "".join(json.dumps(row) + "\n" for row in rows).encode() for name, rows in parts.items()}
        self.files["README.md"] = b"About"
        self.endpoints = {"HF_ENDPOINT": f"{self.url}/hub", "KAGGLE_API_ENDPOINT": f"{self.url}/kaggle"}
        self.credentials = {
            "HF_TOKEN": HUB_TOKEN,
            "KAGGLE_USERNAME": "me",
            "KAGGLE_KEY": KAGGLE_KEY,
            "AZURE_STORAGE_CONNECTION_STRING": f"{AZURE_ACCOUNT};BlobEndpoint={self.url}/azure",
            "LUTHIER_DATA_URL_PREFIX": f"{self.url}/private/",
            "LUTHIER_DATA_URL_AUTHORIZATION": WEB_TOKEN,
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def first_time(self, *event):
        is_new = event not in self.seen
        self.seen.add(event)
        return is_new

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
