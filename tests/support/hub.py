"""A stand-in for the Hugging Face Hub. It is the real library's HTTP transport, so it opens no socket."""

import contextlib
import hashlib
import re

import httpx2
import huggingface_hub
from huggingface_hub import _tree_cache, constants, errors
from huggingface_hub.utils import _http

_ROUTE = re.compile(r"(?:/api/models|/api)?/((?:datasets/)?[^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)(?:/(.*))?)?")


class Hub:
    """Repositories of folders. A dataset's name begins with `datasets/`.

    Attributes:
      withheld: Names of files whose download fails.
      requests: The path of each so far.
      ranges: Whether it sends only the part of a file that is asked for.
      sent: The bytes of files so far.
    """

    def __init__(self):
        self.withheld, self.requests, self.reachable = set(), [], True
        self.ranges, self.sent = True, 0
        self._commits, self._names = {}, {}

    def publish(self, repository, folder, *tags):
        """Makes the folder's files the new `main`, and returns that commit."""
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        commit = hashlib.sha1(repr((repository, sorted(files.items()))).encode()).hexdigest()
        self._commits[commit] = files
        self._names |= {(repository, name): commit for name in (commit, "main", *tags)}
        return commit

    def answer(self, request):
        self.requests.append(request.url.path)
        if not self.reachable:
            raise errors.OfflineModeIsEnabled(
                "There is no network"
            )  # The library retries other errors for half a minute.
        route = _ROUTE.fullmatch(request.url.path)
        if route is None or (route[1], "main") not in self._names:
            return _missing("RepoNotFound")
        repository, kind, revision, name = route.groups()
        if (commit := self._names.get((repository, revision or "main"))) is None:
            return _missing("RevisionNotFound")
        files = self._commits[commit]
        if kind == "tree":
            listed = [{"type": "file", "path": name, "size": len(x), "oid": _oid(x)} for name, x in files.items()]
            return httpx2.Response(200, json=listed)
        if kind != "resolve":
            return httpx2.Response(200, json={"id": repository, "sha": commit})
        if name in self.withheld and request.method == "GET":
            return httpx2.Response(403)
        if self.ranges and (part := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
            self.sent += len(content := files[name][int(part[1]) : int(part[2]) + 1])
            return httpx2.Response(206, content=content)
        self.sent += len(files[name]) * (request.method == "GET")
        headers = {"X-Repo-Commit": commit, "ETag": _oid(files[name]), "Content-Length": str(len(files[name]))}
        return httpx2.Response(200, headers=headers, content=files[name] if request.method == "GET" else b"")


class _Forgetful(dict):
    """Each call of the library reads its cache from the disk, as a new command would."""

    def __setitem__(self, key, value):
        pass


@contextlib.contextmanager
def stand_in_hub(monkeypatch, cache):
    hub = Hub()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_tree_cache, "_IN_MEMORY_TREE_CACHE", _Forgetful())
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(hub.answer)))
    try:
        yield hub
    finally:
        huggingface_hub.set_client_factory(_http.default_client_factory)


def _oid(content):
    return hashlib.sha1(content).hexdigest()


def _missing(code):
    return httpx2.Response(404, headers={"X-Error-Code": code})
