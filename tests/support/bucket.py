"""A stand-in for Cloud Storage."""

import fsspec
from etils.epath import backend


def mock_bucket(monkeypatch):
    """Until the test ends, `epath` keeps gs:// URLs in the file system that this returns, which is in memory."""

    class Bucket(fsspec.get_filesystem_class("memory")):
        store, pseudo_dirs, cachable = {}, [""], False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

    bucket = Bucket()
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: bucket)
    return bucket
