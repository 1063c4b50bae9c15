import gzip
import json
import subprocess
import sys

import pytest

from llama_index_crag.monitoring import JsonLines, read_log
from tests.support.disks import files_limited_to

RECORD = {"format": 1, "time": "2026-01-01T00:00:00+00:00", "verdict": "correct", "question": "Crème\u2028brûlée?"}
LINE = json.dumps(RECORD, ensure_ascii=False) + "\r\n"
WRITER = f"""
import sys
from llama_index_crag.monitoring import JsonLines
for i in range(200):
    JsonLines(sys.argv[1])({RECORD!a} | {{"id": f"{{sys.argv[2]}}-{{i}}", "answer": "x" * 20_000}})
"""


@pytest.mark.slow
def test_processes_share_a_private_file(tmp_path):
    path = tmp_path / "log"
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, str(n)]) for n in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    log = read_log(path)
    assert (len({r["id"] for r in log}), log.skipped) == (800, 0)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("torn", [b"{", b'{"format":1,"id":"\xc3', LINE.encode()[:-5]])
def test_the_record_after_a_crash_is_kept(tmp_path, torn):
    (path := tmp_path / "log").write_bytes(torn)
    JsonLines(path)(RECORD)
    log = read_log(path)
    assert (list(log), log.skipped) == ([RECORD], 1)


def test_the_record_after_a_full_disk_is_kept(tmp_path):
    sink = JsonLines(tmp_path / "log")
    sink(RECORD)
    with pytest.raises(OSError, match="disk may be full"), files_limited_to(sink.path.stat().st_size + 10):
        sink(RECORD)
    sink(RECORD)
    log = read_log(sink.path)
    assert (list(log), log.skipped) == ([RECORD] * 2, 1)


def test_rotation(tmp_path):
    sink = JsonLines(tmp_path / "log")
    sink(RECORD | {"id": "old"})
    rotated = sink.path.rename(tmp_path / "log.1")
    sink(RECORD | {"id": "new"})
    assert [r["id"] for r in read_log(sink.path)] == ["new"]
    assert [r["id"] for r in read_log([rotated, sink.path])] == ["old", "new"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_logs_as_people_save_and_join_them(tmp_path, encoding, pack):
    (path := tmp_path / "log").write_bytes(pack((LINE + "\r\n").encode(encoding)) * 2)
    log = read_log(path)
    assert (list(log), log.skipped) == ([RECORD] * 2, 0)


def test_a_foreign_line_with_a_format_of_its_own_is_skipped(tmp_path):
    (path := tmp_path / "log").write_bytes(b'{"format": 2, "time": "12:00", "level": "info"}\n' + LINE.encode())
    log = read_log(path)
    assert (list(log), log.skipped) == ([RECORD], 1)


def test_a_cut_archive_gives_what_it_has(tmp_path):
    (path := tmp_path / "log").write_bytes(gzip.compress(LINE.encode() * 3)[:-8])
    log = read_log(path)
    assert (list(log), log.skipped) == ([RECORD] * 3, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINE.encode() + json.dumps(RECORD | {"format": 2}).encode(), "line 2.*Upgrade"),
        (b'{"question": "Why?"}\n', "not a log"),
        (b'{\n "format": 1\n}', "not a log"),
        (b"%PDF\xff\x00\n", "not a log"),
        (b"\x1f\x8b" + b"x" * 20, "damaged"),
    ],
    ids=["newer", "cases", "json", "binary", "gzip"],
)
def test_other_files_are_named(tmp_path, content, message):
    (path := tmp_path / "other").write_bytes(content)
    with pytest.raises(ValueError, match=f"other.*{message}"):
        list(read_log(path))
