"""The Hugging Face Hub and its Xet storage, on loopback, with one repository."""

import hashlib
import http.server
import json
import re
import struct
import threading
import time
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from support import eventually, our_threads

REPO = "org/model"
_CHUNK_BYTES = 2**16


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


def _chunks(content):
    """As Xet stores them: each has a version, two sizes of three bytes, and no compression."""
    pieces = [content[start : start + _CHUNK_BYTES] for start in range(0, len(content), _CHUNK_BYTES)]
    return [struct.pack("<I", len(piece) << 8) * 2 + piece for piece in pieces]


class MockHub(http.server.ThreadingHTTPServer):
    """A fault is a status, "drop" (no answer), "cut" (half an answer), "stall" or "trickle" (until `release`)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.contents = {}, {}, {}
        self.requests = []  # as in "GET /path"
        self.faults = {}  # from a pattern of requests to what the next ones meet
        self.uses_xet = self.is_gated = False
        self.trickling, self.hung_up, self.release = threading.Semaphore(0), threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *error):
        self.release.set()
        self.shutdown()
        self.server_close()

    def publish(self, files, branch="main"):
        self.branches[branch] = commit = _sha256(str(len(self.commits)).encode())[:40]
        self.commits[commit] = files
        self.contents |= {_sha256(content): content for content in files.values()}
        return commit

    def downloaded(self):
        return [match[1] for request in self.requests if (match := re.match(r"GET .*/resolve/\w+/(.*)", request))]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(request := f"{self.command} {path}")
        due = [faults for pattern, faults in hub.faults.items() if faults and re.search(pattern, request)]
        fault = due[0].pop(0) if due else None
        if fault == "stall":
            hub.release.wait()
        if fault in ("stall", "drop"):
            return
        status, headers, body = (fault, {}, b"") if isinstance(fault, int) else self._answer(path)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if fault == "trickle":
            self._trickle(body)
        elif self.command == "GET":
            with suppress(OSError):
                self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_POST = do_GET

    def _trickle(self, body):
        """The last byte is held back, so it cannot end before the test lets it."""
        self.server.trickling.release()
        sent = 0
        try:
            while not self.server.release.wait(0.01):
                sent += self.wfile.write(body[sent : min(sent + 1024, len(body) - 1)])
            self.wfile.write(body[sent:])
        except OSError:
            self.server.hung_up.set()

    def _answer(self, path):
        hub = self.server
        if match := re.fullmatch(r"/(v1/reconstructions|xorbs)/(\w+)", path):
            return self._from_xet(*match.groups())
        api = re.fullmatch(rf"/api/models/{REPO}(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        if not (match := api or re.fullmatch(rf"/{REPO}/(resolve)/([^/]+)/(.+)", path)):
            return 404, {"X-Error-Code": "RepoNotFound"}, {}
        kind, revision, name = match.groups()
        commit = hub.branches.get(revision or "main", revision)
        if (files := hub.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, {}
        if kind in (None, "revision"):
            siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
            return 200, {}, {"id": REPO, "sha": commit, "siblings": siblings}
        if kind == "tree":
            return 200, {}, [self._entry(path, files[path]) for path in files if path.startswith(name)]
        if hub.is_gated:  # its listing is public, and its files are not
            return 401, {"X-Error-Code": "GatedRepo"}, {}
        if kind == "xet-read-token":
            return 200, {"X-Xet-Cas-Url": hub.url, "X-Xet-Access-Token": "t", "X-Xet-Token-Expiration": 2**32}, {}
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, {}
        headers = {"X-Repo-Commit": commit, "ETag": _sha256(files[name])}
        if self._is_on_xet(name):
            route = f"{hub.url}/api/models/{REPO}/xet-read-token/{commit}"
            headers |= {"X-Xet-Hash": headers["ETag"], "X-Xet-Refresh-Route": route}
        return 200, headers, files[name]

    def _is_on_xet(self, name):
        return self.server.uses_xet and name.endswith((".safetensors", ".gguf"))

    def _entry(self, name, content):
        entry = {"type": "file", "path": name, "size": len(content), "oid": (digest := _sha256(content))[:40]}
        large = {"xetHash": digest, "lfs": {"oid": digest, "size": len(content), "pointerSize": 1}}
        return entry | large if self._is_on_xet(name) else entry

    def _from_xet(self, kind, digest):
        chunks = _chunks(content := self.server.contents[digest])
        if kind == "xorbs":
            return 206, {}, b"".join(chunks)
        if not self.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            return 416, {}, b""
        every = {"start": 0, "end": len(chunks)}
        span = {"start": 0, "end": sum(map(len, chunks)) - 1}
        sources = {digest: [{"range": every, "url": f"{self.server.url}/xorbs/{digest}", "url_range": span}]}
        terms = [{"hash": digest, "unpacked_length": len(content), "range": every}]
        return 200, {}, {"offset_into_first_range": 0, "terms": terms, "fetch_info": sources}

    def log_message(self, *arguments):
        pass


def has_no_call_left():
    return all(thread.name != "sideloop-hub" for thread in our_threads())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "DOWNLOAD_CHUNK_SIZE": 1024,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
        impatient = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        for module in (huggingface_hub.utils._http, huggingface_hub.file_download):
            monkeypatch.setattr(module, "time", impatient)
        yield hub
        hub.release.set()
        eventually(has_no_call_left)  # while the settings still point here
