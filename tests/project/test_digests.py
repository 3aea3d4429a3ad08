import os

import pytest

from torchmemlint.index import digests
from torchmemlint.index.store import Store, digest
from torchmemlint.sources.reading import read_optional


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{number}.py" for number in range(digests.FEW_FILES + 1)]
    for path in paths:
        path.write_bytes(b"x = 1")
    return paths


def digests_and_reads(files, monkeypatch):
    reads = []
    with monkeypatch.context() as patch:
        patch.setattr(digests, "read_optional", lambda path, limit: reads.append(path) or read_optional(path, limit))
        found = digests.digests_of(map(str, files), 100, Store(str(files[0].with_name("cache"))), "digests")
    return found, reads


def test_only_a_changed_file_is_read_again_even_with_its_size_and_date_kept(files, monkeypatch):
    monkeypatch.setattr(digests, "_COARSEST_CLOCK_NS", 0)
    digests_and_reads(files, monkeypatch)
    before = files[0].stat()
    while files[0].stat().st_ctime_ns == before.st_ctime_ns:
        files[0].write_bytes(b"x = 2")
        os.utime(files[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    found, reads = digests_and_reads(files, monkeypatch)
    assert reads == [str(files[0])]
    assert (found[str(files[0])], found[str(files[1])]) == (digest(b"x = 2"), digest(b"x = 1"))


def test_files_that_were_just_written_are_always_read(files, monkeypatch):
    monkeypatch.setattr(digests, "_COARSEST_CLOCK_NS", 10**12)
    digests_and_reads(files, monkeypatch)
    assert digests_and_reads(files, monkeypatch)[1] == list(map(str, files))
