"""A stand-in for the Hugging Face Hub on the loopback interface, which the real clients talk to."""

import base64
import hashlib
import json
import re
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.buckets import BucketRoutes, Xet

TOKEN, OWNER = "hf_" + "s3cr3t" * 6, "someone"
# Valid, of an account that has accepted no terms. Valid, and not allowed to read gated repositories.
STRANGER, NARROW = "hf_" + "0th3r" * 7, "hf_" + "n4rr0w" * 6
# The stand-in for buckets reads only chunks that are not compressed. Xet retries once, and at once.
XET_SETTINGS = {"HF_XET_XORB_COMPRESSION_POLICY": "none", "HF_XET_TELEMETRY_ENABLED": "0"}
XET_SETTINGS |= {"HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1", "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms"}


@dataclass
class Fault:
    """What the next `times` requests meet, of those whose "METHOD path" has the pattern."""

    pattern: str
    times: float = 1
    status: int | None = None
    headers: dict = field(default_factory=dict)
    # The connection drops after this many bytes of the body. With neither this nor a status, the server is silent.
    cut_after: int | None = None


class Hub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.xet, self.write, self.read = Xet(), TOKEN, NARROW
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        # Folders are by "owner/name", "owner/name@branch" or "datasets/owner/name".
        self.folders, self.gated, self.downloaded = {}, set(), []
        # The names and folders of earlier commits, which no branch points to.
        self.history = []
        # Of the repositories that were created: whether each is private, and where commits are unpacked.
        self.private, self.uploads, self.fails_commits = {}, None, False
        # Each request as "METHOD path", and how many bytes of each file were sent.
        self.faults, self.requests, self.sent, self.ignores_ranges = [], [], Counter(), False
        self.authorizations = set()
        # Xet's hash for a file's name, and the address of its storage.
        self.xet_hashes, self.xet_url = {}, None
        # The listing claims these sizes in place of the real ones. It puts files of a megabyte or more in LFS.
        self.claimed_sizes = {}
        self.buckets = {}

    def handle_error(self, request, address):
        """A client that is stopped hangs up in the middle of an answer."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def push(self, name, folder):
        """Moves a branch to a new commit. Its last one can still be asked for."""
        self.history.append((name, self.folders[name]))
        self.folders[name] = folder

    def find(self, repo, revision):
        """A revision's folder and commit."""
        for name, folder in (*self.folders.items(), *self.history):
            commit = hashlib.sha1(f"{name}{folder}".encode()).hexdigest()
            if name.partition("@")[0] == repo and revision in (commit, name.partition("@")[2] or "main"):
                return folder, commit
        return None, None


class _Handler(BucketRoutes, BaseHTTPRequestHandler):
    def do_GET(self):
        if self.is_for_buckets:
            return self.answer_for_buckets()
        path = unquote(urlsplit(self.path).path)
        if (fault := self._take_fault()) and fault.cut_after is None:
            return self._fail(fault)
        if path == "/xet-read-token":
            # hf_xet reads the body, and huggingface_hub the headers.
            access = {"casUrl": self.server.xet_url, "accessToken": "xet", "exp": 2**32}
            names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
            return self._send(200, json.dumps(access).encode(), dict(zip(names, access.values(), strict=True)))
        api = re.fullmatch(
            r"/api/(?:models/|(?=datasets/))((?:datasets/)?[^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", path
        )
        request = api or re.fullmatch(r"/((?:datasets/)?[^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path)
        repo, verb, revision, name = request.groups() if request else (None,) * 4
        if repo not in self.server.folders:
            return self._refuse(404, "RepoNotFound")
        folder, commit = self.server.find(repo, revision or "main")
        if folder is None:
            return self._refuse(404, "RevisionNotFound")
        if api:
            return self._describe(repo, verb, folder, commit, name)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if repo in self.server.gated and token != TOKEN and name != "README.md":
            if token == NARROW:
                return self._send(403, b"")
            return self._refuse(403 if token == STRANGER else 401, "GatedRepo")
        if not (folder / name).is_file():
            return self._refuse(404, "EntryNotFound")
        content = (folder / name).read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": commit}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, content[int(part[1]) : int(part[2]) + 1], headers)
        if self.command == "HEAD":
            if name in self.server.xet_hashes:
                headers["X-Xet-Hash"] = self.server.xet_hashes[name]
                headers["X-Xet-Refresh-Route"] = f"{self.server.url}/xet-read-token"
            return self._send(200, content, headers)
        self.server.downloaded.append(name)
        status = 200
        if (rest := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))) and not self.server.ignores_ranges:
            headers["Content-Range"] = f"bytes {rest[1]}-{len(content) - 1}/{len(content)}"
            status, content = 206, content[int(rest[1]) :]
        headers["Content-Length"] = len(content)
        content = content[: fault.cut_after] if fault else content
        self.server.sent[name] += len(content)
        return self._send(status, content, headers)

    do_HEAD = do_GET

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.is_for_buckets:
            return self.answer_for_buckets()
        if "/paths-info/" in self.path:
            return self.do_GET()
        if fault := self._take_fault():
            return self._fail(fault)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._send(401, f"Invalid credentials: {self.headers.get('Authorization')}".encode())
        if self.path == "/api/repos/create":
            return self._create(json.loads(self.body))
        if "/preupload/" in self.path:
            files = json.loads(self.body)["files"]
            return self._json({"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        if commit := re.match("/api/models/(.+)/commit/", self.path):
            return self._commit(commit[1])
        return self._json({})  # the card's validation

    def _take_fault(self):
        self.server.authorizations.add(self.headers.get("Authorization"))
        self.server.requests.append(line := f"{self.command} {unquote(urlsplit(self.path).path)}")
        for fault in self.server.faults:
            if fault.times and re.search(fault.pattern, line):
                fault.times -= 1
                return fault
        return None

    def _fail(self, fault):
        if fault.status:
            self._send(fault.status, b"", fault.headers)
        else:
            self.rfile.read()  # until the client hangs up

    def _describe(self, repo, verb, folder, commit, within):
        def entry(path):
            kind = "file" if path.is_file() else "directory"
            return {"type": kind, "path": str(path.relative_to(folder)), "size": path.stat().st_size, "oid": commit}

        if verb == "tree":
            if not (folder / within).is_dir():
                return self._refuse(404, "EntryNotFound")
            is_deep = "recursive=true" in self.path.lower()
            return self._json([entry(path) for path in (folder / within).glob("**/*" if is_deep else "*")])
        if verb == "paths-info":
            asked = json.loads(self.body) if self.body.startswith(b"{") else parse_qs(self.body.decode())
            names = [asked["paths"]] if isinstance(asked["paths"], str) else asked["paths"]
            return self._json([entry(folder / name) for name in names if (folder / name).exists()])
        paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
        files = [
            {"rfilename": name} | (self._blob(name, paths[name]) if "blobs" in self.path else {}) for name in paths
        ]
        return self._json({"id": repo, "sha": commit, "siblings": files, "private": self.server.private.get(repo)})

    def _blob(self, name, path):
        size = self.server.claimed_sizes.get(name, path.stat().st_size)
        if size is None or size < 10**6:
            return {"size": size}
        sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
        return {"size": size, "lfs": {"size": size, "sha256": sha256, "pointerSize": 134}}

    def _create(self, request):
        repo = f"{request.get('organization') or OWNER}/{request['name']}"
        if not (existed := repo in self.server.folders):
            self.server.private[repo] = request.get("private") or request.get("visibility") == "private"
            self.server.folders[repo] = self.server.uploads / repo
            self.server.folders[repo].mkdir(parents=True)
        self._send(409 if existed else 200, json.dumps({"url": f"{self.server.url}/{repo}"}).encode())

    def _commit(self, repo):
        if self.server.fails_commits:
            return self._send(400, f"Failed for {self.headers['Authorization']}".encode())
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                (path := self.server.folders[repo] / line["value"]["path"]).parent.mkdir(exist_ok=True)
                path.write_bytes(base64.b64decode(line["value"]["content"]))
        return self._json({"commitUrl": f"{self.server.url}/{repo}/commit/{'c' * 40}", "commitOid": "c" * 40})

    def _json(self, value):
        self._send(200, json.dumps(value).encode())

    def _refuse(self, status, code):
        self._send(status, b"", {"X-Error-Code": code})

    def _send(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
