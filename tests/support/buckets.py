"""The Hub's buckets, and Xet's storage behind them, written from the client's source and Xet's protocol.

Chunks are not decompressed here, so the client must have the `XET_SETTINGS` of hub.py.
"""

import json
import re
import struct
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import unquote, urlsplit

# A shard is made of records of this size. Flags say whether a file has further ones.
RECORD, HAS_VERIFICATION, HAS_SHA256 = 48, 1 << 31, 1 << 30
CHUNK_HEADER, PAGE = 8, 50


class Xet:
    """It outlives a reset, because the client remembers what it has uploaded."""

    def __init__(self):
        # Each xorb's chunks with their headers, and each file's terms: a xorb, and the range of its chunks.
        self.xorbs, self.terms = {}, {}

    def add_xorb(self, name, content):
        chunks, at = [], 0
        while at < len(content) and content[at] == 0:
            end = at + CHUNK_HEADER + int.from_bytes(content[at + 1 : at + 4], "little")
            chunks.append(content[at:end])
            at = end
        self.xorbs[name] = chunks

    def add_shard(self, content):
        at = RECORD
        while content[at : at + 32] != b"\xff" * 32:
            flags, count = struct.unpack_from("<II", content, at + 32)
            starts = range(at + RECORD, at + RECORD * (count + 1), RECORD)
            terms = [(_hash_at(content, each), *struct.unpack_from("<II", content, each + 40)) for each in starts]
            self.terms[_hash_at(content, at)] = terms
            at += RECORD * (1 + count * (2 if flags & HAS_VERIFICATION else 1) + bool(flags & HAS_SHA256))

    def content(self, name):
        chunks = (chunk for xorb, start, end in self.terms.get(name, ()) for chunk in self.xorbs[xorb][start:end])
        return b"".join(chunk[CHUNK_HEADER:] for chunk in chunks)

    def reconstruction(self, name, url):
        terms, sources = [], {}
        for xorb, start, end in self.terms[name]:
            first, last = (sum(map(len, self.xorbs[xorb][:each])) for each in (start, end))
            span = {"hash": xorb, "range": {"start": start, "end": end}}
            terms.append(span | {"unpacked_length": last - first - CHUNK_HEADER * (end - start)})
            source = {"url": f"{url}/xorb/{xorb}", "url_range": {"start": first, "end": last - 1}}
            sources.setdefault(xorb, []).append(span | source)
        return {"offset_into_first_range": 0, "terms": terms, "fetch_info": sources}


def _hash_at(content, at):
    return "".join(f"{number:016x}" for number in struct.unpack_from("<4Q", content, at))


@dataclass
class Bucket:
    xet: Xet
    private: bool = True
    quota: float = float("inf")
    # Each file's entry in a list, by its path.
    entries: dict = field(default_factory=dict)
    # The files that were asked for whole.
    fetched: list = field(default_factory=list)

    def __getitem__(self, path):
        return self.xet.content(self.entries[path]["xetHash"])

    def names(self, pattern=""):
        return sorted(path for path in list(self.entries) if re.search(pattern, path))

    @property
    def size(self):
        return sum(entry["size"] for entry in list(self.entries.values()))

    def apply(self, operations):
        """Returns False, and changes nothing, if that would be over the quota."""
        entries = dict(self.entries)
        for operation in operations:
            entries.pop(path := operation["path"], None)
            if operation["type"] != "deleteFile":
                date = datetime.fromtimestamp((operation.get("mtime") or 0) / 1000, UTC).strftime(
                    "%Y-%m-%dT%H:%M:%S.%fZ"
                )
                name = operation["xetHash"]
                entry = {"type": "file", "path": path, "size": len(self.xet.content(name)), "xetHash": name}
                entries[path] = entry | {"mtime": date, "uploadedAt": date}
        if sum(entry["size"] for entry in entries.values()) > max(self.quota, self.size):
            return False
        self.entries = entries
        return True


class BucketRoutes:
    """For the Hub's request handler. Its server has `buckets` and `xet`, and the tokens that may `write` and `read`."""

    @property
    def is_for_buckets(self):
        return self.path.startswith(("/api/buckets/", "/buckets/", "/cas/"))

    def answer_for_buckets(self):
        path = unquote(urlsplit(self.path).path)
        fault = self._take_fault()
        if fault and fault.cut_after is None:
            return self._fail(fault)
        if fault:  # The request has its effect, and its answer is lost.
            self.wfile, self.close_connection = _Nowhere(), True
        if path.startswith("/cas/"):
            return self._xet(path.removeprefix("/cas/"))
        name, verb, rest = re.fullmatch(r"(?:/api)?/buckets/([^/]+/[^/]+)/?([\w-]*)/?(.*)", path, re.DOTALL).groups()
        name, token = name.replace("me/", "someone/"), self.headers.get("Authorization", "").removeprefix("Bearer ")
        writes = verb in ("batch", "xet-write-token") or (self.command == "POST" and not verb)
        if token not in (self.server.write, self.server.read):
            return self._send(401, f"Invalid credentials: {token}".encode())
        if writes and token != self.server.write:
            return self._send(403, b"")
        if writes and not verb:
            return self._create_bucket(name, json.loads(self.body))
        if name not in self.server.buckets:
            return self._refuse(404, "RepoNotFound")
        return self._in_bucket(name, self.server.buckets[name], verb, rest)

    def _create_bucket(self, name, request):
        status, is_private = 409, request.get("private") or request.get("visibility") == "private"
        if name not in self.server.buckets:
            status, self.server.buckets[name] = 200, Bucket(self.server.xet, bool(is_private))
        self._send(status, json.dumps({"url": f"{self.server.url}/buckets/{name}"}).encode())

    def _in_bucket(self, name, bucket, verb, rest):
        url = self.server.url
        if not verb:
            sizes = {"size": bucket.size, "totalFiles": len(bucket.entries)}
            return self._json({"id": name, "private": bucket.private, "createdAt": "2026-01-01T00:00:00.000Z"} | sizes)
        if verb == "tree":
            found = [entry for path, entry in sorted(bucket.entries.items()) if path.startswith(rest)]
            first = int(match[1]) if (match := re.search(r"cursor=(\d+)", self.path)) else 0
            more = {"Link": f'<{url}{urlsplit(self.path).path}?cursor={first + PAGE}>; rel="next"'}
            return self._send(
                200, json.dumps(found[first : first + PAGE]).encode(), more if found[first + PAGE :] else {}
            )
        if verb == "paths-info":
            paths = json.loads(self.body)["paths"]
            return self._json([bucket.entries[path] for path in paths if path in bucket.entries])
        if verb == "batch":
            if bucket.apply(map(json.loads, self.body.splitlines())):
                return self._json({"success": True, "failed": []})
            return self._send(403, b'{"error": "Private repository storage limit reached"}')
        if verb.startswith("xet-"):
            access = {"casUrl": f"{url}/cas", "accessToken": "xet", "exp": 2**32}
            names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
            return self._send(200, json.dumps(access).encode(), dict(zip(names, access.values(), strict=True)))
        if rest not in bucket.entries:
            return self._refuse(404, "EntryNotFound")
        route = f"{url}/api/buckets/{name}/xet-read-token"
        return self._ranged(bucket[rest], {"X-Xet-Hash": bucket.entries[rest]["xetHash"], "X-Xet-Refresh-Route": route})

    def _xet(self, path):
        xet, name = self.server.xet, path.rpartition("/")[2]
        if path.startswith("v1/xorbs/"):
            xet.add_xorb(name, self.body)
            return self._json({"was_inserted": True})
        if path in ("shards", "v1/shards"):
            xet.add_shard(self.body)
            return self._json({"result": 1})
        if path.startswith("v1/reconstructions/"):
            if not self.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
                return self._send(416, b"")
            for bucket in self.server.buckets.values():
                bucket.fetched += [path for path, entry in bucket.entries.items() if entry["xetHash"] == name]
            return self._json(xet.reconstruction(name, f"{self.server.url}/cas"))
        if path.startswith("xorb/"):
            return self._ranged(b"".join(xet.xorbs[name]))
        return self._send(404, b"")

    def _ranged(self, content, headers=None):
        if not (part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self._send(200, content, headers)
        span = {"Content-Range": f"bytes {part[1]}-{part[2]}/{len(content)}"}
        return self._send(206, content[int(part[1]) : int(part[2]) + 1], (headers or {}) | span)


class _Nowhere:
    closed = True

    def write(self, _):
        pass

    flush = close = lambda _: None
