"""A stand-in for the Hugging Face Hub on the loopback interface, which the real client talks to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folders, self.gated, self.downloaded = {}, set(), []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        listing = re.match(r"/api/models/([^/]+/[^/?]+)", self.path)
        request = listing or re.match(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", self.path)
        folder = self.server.folders.get(request[1]) if request else None
        if folder is None:
            return self._refuse(404, "RepoNotFound")
        if listing:
            files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*") if path.is_file()]
            return self._send(200, json.dumps({"id": request[1], "sha": COMMIT, "siblings": files}).encode())
        if request[1] in self.server.gated:
            return self._refuse(401, "GatedRepo")
        if not (folder / request[2]).is_file():
            return self._refuse(404, "EntryNotFound")
        if self.command == "GET":
            self.server.downloaded.append(request[2])
        content = (folder / request[2]).read_bytes()
        return self._send(200, content, {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def _refuse(self, status, code):
        self._send(status, b"", {"X-Error-Code": code})

    def _send(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
