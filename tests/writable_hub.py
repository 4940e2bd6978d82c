"""A Hub on loopback that can be written to, by LFS and by Xet. test_publish.py checks it with the official client."""

import base64
import hashlib
import json
import re
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pyarrow as pa
import yaml

from fake_hub import TOKEN

PART = 100_000


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def is_large(path):
    return path.endswith((".safetensors", ".gguf", ".pt", ".bin"))


def oid(path, data):
    return sha256(data) if is_large(path) and data else hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def xet_hash(raw):
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", raw))


def chunks_of(xorb):
    """Each is stored plain, or by LZ4, maybe with its bytes sorted into four groups."""
    chunks = []
    while xorb and not xorb.startswith(b"XETBLOB"):
        stored, scheme, size = int.from_bytes(xorb[1:4], "little"), xorb[4], int.from_bytes(xorb[5:8], "little")
        data, xorb = xorb[8 : 8 + stored], xorb[8 + stored :]
        data = pa.decompress(data, size, codec="lz4", asbytes=True) if scheme else data
        chunk = bytearray(data)
        for group in range(4 * (scheme == 2)):
            count = len(range(group, size, 4))
            chunk[group::4], data = data[:count], data[count:]
        chunks.append(bytes(chunk))
    return chunks


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        hub, path, body = self.server.hub, unquote(self.path.split("?")[0]), self.read_body()
        is_storage, token = self.server is hub.storage, self.headers.get("Authorization")
        hub.requests.append((self.command, path))
        hub.leaked |= is_storage and TOKEN in (token or "")
        routes = [(found, getattr(hub, name)) for pattern, name in ROUTES if (found := re.fullmatch(pattern, path))]
        is_open = any(f"/{name}/" in f"{path}/" and not own["private"] for name, own in hub.repos.items())
        if not is_storage and token != f"Bearer {TOKEN}" and not (is_open and self.command in ("GET", "HEAD")):
            status, reply, headers = 401, {"error": f"Invalid credentials: {token}"}, {}
        elif fault := next((fault for fault in hub.faults if re.search(fault[0], path)), None):
            hub.faults.remove(fault)
            status, reply, headers = fault[1](lambda: routes[0][1](body, *routes[0][0].groups()))
        elif routes:
            status, reply, headers = routes[0][1](body, *routes[0][0].groups())
        else:
            status, reply, headers = 404, {}, {}
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(reply), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(reply * (self.command != "HEAD"))

    do_HEAD = do_POST = do_PUT = do_GET

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        assert self.command != "PUT", "S3 needs a length"
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    def log_message(self, *_):
        pass


REPO = r"([\w.-]+/[\w.-]+)"
ROUTES = [
    ("/api/whoami-v2", "whoami"),
    ("/api/validate-yaml", "validate"),
    ("/api/repos/create", "create"),
    (f"/api/models/{REPO}(?:/revision/.+)?", "info"),
    (f"/api/models/{REPO}/tree/[^/]+", "tree"),
    (f"/api/models/{REPO}/preupload/main", "preupload"),
    (f"/api/models/{REPO}/commit/main", "commit"),
    (f"/api/models/{REPO}/xet-write-token/main", "xet_token"),
    (f"/{REPO}.git/info/lfs/objects/batch", "batch"),
    (f"/{REPO}/resolve/[^/]+/(.+)", "resolve"),
    (r"/put/(\w+)/(\d+)", "put"),
    (r"/complete/(\w+)", "complete"),
    ("/verify", "verify"),
    (r"/v1/xorbs/default/(\w+)", "xorb"),
    ("/v1/shards", "shard"),
]
MISSING = 404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"}


class WritableHub:
    """`transfer` is `lfs`; `xet`, where a client offers it; or `xet_only`. A fault replaces one request's answer."""

    def __init__(self, home):
        self.repos, self.objects, self.parts, self.xorbs, self.requests, self.faults = {}, {}, {}, {}, [], []
        self.transfer, self.leaked = "lfs", False
        self.api, self.storage = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
        for server in (self.api, self.storage):
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in (self.api, self.storage))
        self.env = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
        self.env |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_XET": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def stop(self):
        for server in (self.api, self.storage):
            server.shutdown()
            server.server_close()

    def add(self, name, folder=None, private=True):
        files = {path.name: path.read_bytes() for path in folder.iterdir()} if folder else {}
        self.repos[name] = {"private": private, "files": files, "commits": 0}

    def head(self, name):
        return hashlib.sha1(f"{name} {self.repos[name]['commits']}".encode()).hexdigest()

    def count(self, pattern):
        return sum(bool(re.search(pattern, path)) for _, path in self.requests)

    def whoami(self, _):
        return 200, {"name": "maker", "type": "user", "auth": {"accessToken": {"role": "write"}}}, {}

    def validate(self, body):
        front = yaml.safe_load(json.loads(body)["content"].split("---\n")[1])
        if str(front.get("base_model")).startswith("/"):
            return 400, {"errors": [{"message": "base_model is not valid"}]}, {}
        return 200, {}, {}

    def create(self, body):
        asked = json.loads(body)
        name = f"{asked['organization'] or 'maker'}/{asked['name']}"
        if name in self.repos:
            return 409, {"error": "You already created this model repo", "url": f"{self.url}/{name}"}, {}
        self.add(name, private=asked.get("visibility") == "private")
        return 200, {"url": f"{self.url}/{name}"}, {}

    def info(self, _, name):
        if name not in self.repos:
            return MISSING
        files = [{"rfilename": path} for path in self.repos[name]["files"]]
        return 200, {"id": name, "sha": self.head(name), "private": self.repos[name]["private"], "siblings": files}, {}

    def tree(self, _, name):
        files = self.repos[name]["files"].items()
        return 200, [{"type": "file", "path": p, "size": len(data), "oid": oid(p, data)} for p, data in files], {}

    def resolve(self, _, name, path):
        if name not in self.repos:
            return MISSING
        if (data := self.repos[name]["files"].get(path)) is None:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.head(name)}
        return 200, data, {"ETag": f'"{oid(path, data)}"', "X-Repo-Commit": self.head(name)}

    def preupload(self, body, name):
        def answer(path, size, sample):
            assert len(base64.b64decode(sample)) == min(size, 512)
            mode = ("xet" if self.transfer == "xet_only" else "lfs") if is_large(path) else "regular"
            old = self.repos[name]["files"].get(path) if mode != "xet" else None
            return {
                "path": path,
                "uploadMode": mode,
                "shouldIgnore": False,
                "oid": None if old is None else oid(path, old),
            }

        return 200, {"files": [answer(**file) for file in json.loads(body)["files"]]}, {}

    def batch(self, body, _):
        def answer(oid, size):
            upload = {"href": f"{self.storage_url}/put/{oid}/0"}
            if size > PART:
                parts = {f"{n}": f"{self.storage_url}/put/{oid}/{n}" for n in range(-(-size // PART), 0, -1)}
                upload = {"href": f"{self.storage_url}/complete/{oid}", "header": {"chunk_size": str(PART), **parts}}
            actions = {"upload": upload, "verify": {"href": f"{self.url}/verify"}}
            return {"oid": oid, "size": size, **({} if oid in self.objects else {"actions": actions})}

        asked = json.loads(body)
        transfer = "xet" if self.transfer == "xet" and "xet" in asked["transfers"] else "basic"
        return 200, {"transfer": transfer, "objects": [answer(**item) for item in asked["objects"]]}, {}

    def put(self, body, oid, number):
        self.parts[oid, int(number)] = body
        if number == "0":
            self.objects[sha256(body)] = body
        return 200, b"", {"ETag": f'"{sha256(body)}"'}

    def complete(self, body, oid):
        parts = [(self.parts[oid, part["partNumber"]], part["etag"]) for part in json.loads(body)["parts"]]
        assert all(tag == f'"{sha256(data)}"' for data, tag in parts)
        whole = b"".join(data for data, _ in parts)
        self.objects[sha256(whole)] = whole
        return 200, {}, {}

    def verify(self, body):
        return 200 if json.loads(body)["oid"] in self.objects else 404, {}, {}

    def xet_token(self, *_):
        headers = {"X-Xet-Cas-Url": self.storage_url, "X-Xet-Access-Token": "xet", "X-Xet-Token-Expiration": 2**32}
        return 200, {"casUrl": self.storage_url, "accessToken": "xet", "exp": 2**32}, headers

    def xorb(self, body, name):
        self.xorbs[name] = chunks_of(body)
        return 200, {"was_inserted": True}, {}

    def shard(self, body):
        """After its header, records of 48 bytes: for each file, its ranges of chunks, and then any checks."""
        records = struct.iter_unpack("<32s4I", body[48 : len(body) // 48 * 48])
        for name, flags, count, *_ in records:
            if name == b"\xff" * 32:
                break
            ranges = [next(records) for _ in range(count)]
            data = b"".join(b"".join(self.xorbs[xet_hash(xorb)][start:end]) for xorb, _, _, start, end in ranges)
            self.objects[xet_hash(name)] = self.objects[sha256(data)] = data
            for _ in range(count * (flags >> 31) + (flags >> 30 & 1)):
                next(records)
        return 200, {"result": 1}, {}

    def commit(self, body, name):
        header, *lines = map(json.loads, body.splitlines())
        assert header["key"] == "header" and header["value"]["summary"]
        files = dict(self.repos[name]["files"])
        for kind, file in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del files[file["path"]]
            elif kind == "file":
                files[file["path"]] = base64.b64decode(file["content"])
            else:
                assert (file["algo"] == "xet") == (self.transfer == "xet_only")
                files[file["path"]] = self.objects[file["oid"]]
        self.repos[name] |= {"files": files, "commits": self.repos[name]["commits"] + 1}
        return 200, {"commitOid": self.head(name), "commitUrl": f"{self.url}/{name}/commit/{self.head(name)}"}, {}
