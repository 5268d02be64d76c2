"""Stand-ins for Civitai, Google Drive and any other site, on the loopback interface. Every https request goes there."""

import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from requests.adapters import HTTPAdapter

KEY = "c1v1ta1" * 4
_PAGE = b"<!DOCTYPE html><html><body>Sign in</body></html>"
_WARNING = (
    '<html><form id="download-form" action="https://drive.usercontent.google.com/download" method="get">'
    '<input type="hidden" name="id" value="{}"><input type="hidden" name="confirm" value="t"></form></html>'
)


class Sites(ThreadingHTTPServer):
    def __init__(self, monkeypatch):
        super().__init__(("127.0.0.1", 0), _Handler)
        # Contents by "host/path", and on Drive by id. Civitai's versions by id, newest first.
        self.files, self.on_drive, self.versions = {}, {}, {}
        # What the next answers for a file meet: an HTTP status, or with "cut" a connection that drops.
        self.faults, self.ignores_ranges = [], False
        # The hosts that saw a token, and where each answer for a file began.
        self.saw_token, self.starts, self.requests = set(), [], Counter()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        send = HTTPAdapter.send

        def send_here(adapter, request, **options):
            url, here = urlsplit(request.url), request.copy()
            here.url = url._replace(scheme="http", netloc=f"127.0.0.1:{self.server_port}").geturl()
            here.headers["Host"] = url.netloc
            response = send(adapter, here, **options | {"proxies": {}})
            response.url, response.request = request.url, request
            return response

        monkeypatch.setattr(HTTPAdapter, "send", send_here)

    def publish(self, version, content, kind="Checkpoint", name="model.safetensors", sha256=None, base="SD 1.5"):
        """A new version on the page of Civitai's model 1."""
        self.files[f"storage.example/{version}"] = content
        file = {"name": name, "type": "Model", "primary": True, "sizeKB": len(content) / 1024}
        file["hashes"] = {"SHA256": (sha256 or hashlib.sha256(content).hexdigest()).upper()}
        file["downloadUrl"] = f"https://civitai.com/api/download/models/{version}"
        described = {"id": version, "status": "Published", "baseModel": base, "model": {"type": kind}}
        self.versions = {str(version): described | {"files": [file]}} | self.versions

    def handle_error(self, *_):
        """A client hangs up once it has a file's header."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        sites, host, url = self.server, self.headers["Host"], urlsplit(self.path)
        query, last = dict(parse_qsl(url.query)), url.path.rpartition("/")[2]
        sites.requests[host] += 1
        if "Authorization" in self.headers:
            sites.saw_token.add(host)
        if url.path == "/api/v1/models/1":
            return self._send(200, json.dumps({"modelVersions": [*sites.versions.values()]}).encode())
        if url.path.startswith("/api/v1/model-versions/") and last in sites.versions:
            return self._send(200, json.dumps(sites.versions[last]).encode())
        if url.path.startswith("/api/download/models/"):
            is_known = self.headers["Authorization"] == f"Bearer {KEY}"
            place = f"https://storage.example/{last}?signature=s3cr3t" if is_known else "https://auth.civitai.com/login"
            return self._send(307, b"", {"Location": place})
        if host == "drive.google.com" and query["id"] in sites.on_drive:
            return self._send(200, _WARNING.format(query["id"]).encode(), {"Content-Type": "text/html"})
        if host == "drive.usercontent.google.com" and query["confirm"]:
            name, content = sites.on_drive[query["id"]]
            return self._file(content, {"Content-Disposition": f'attachment; filename="{name}"'})
        if host + url.path in sites.files:
            return self._file(sites.files[host + url.path], {})
        if host == "drive.google.com" or last == "login":
            return self._send(200, _PAGE, {"Content-Type": "text/html; charset=utf-8"})
        return self._send(404, b"")

    def _file(self, content, headers):
        sites, status, start = self.server, 200, 0
        if isinstance(fault := sites.faults.pop(0) if sites.faults else None, int):
            return self._send(fault, b"")
        if (rest := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))) and not sites.ignores_ranges:
            status, start = 206, int(rest[1])
        sites.starts.append(start)
        headers |= {"ETag": hashlib.md5(content).hexdigest(), "Content-Length": len(content) - start}
        self._send(status, content[start : (start + len(content)) // 2 if fault else None], headers)

    def _send(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
