"""An upload stays inside its folder and inside its limits."""

import io
import os
import tarfile

import pytest

from midplan.proto.v1.runner_pb2 import Failure
from midplan.runner.failures import FailureError
from midplan.runner.source_tree import Limits, SourceTree

LIMITS = Limits(expanded_bytes=1000, entries=5)


def entry(name: str, **fields) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    for key, value in fields.items():
        setattr(member, key, value)
    return member


def symlink(name: str, target: str) -> tarfile.TarInfo:
    return entry(name, type=tarfile.SYMTYPE, linkname=target)


def hard_link(name: str, target: str) -> tarfile.TarInfo:
    return entry(name, type=tarfile.LNKTYPE, linkname=target)


def pack(*members: tarfile.TarInfo) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for member in members:
            archive.addfile(member, io.BytesIO(b"x" * member.size))
    return packed.getvalue()


@pytest.fixture
def unpack(tmp_path):
    (tmp_path / "root").mkdir()
    tree = SourceTree(tmp_path / "root", LIMITS)

    def unpack(data: bytes) -> None:
        (tmp_path / "upload").write_bytes(data)
        tree.unpack("source.tar.gz", tmp_path / "upload")
        tree.make_symlinks()

    return unpack


def test_an_archive_at_the_limits_is_unpacked_with_tame_modes(unpack, tmp_path):
    top = entry("./", type=tarfile.DIRTYPE, mode=0)
    unpack(pack(top, entry("./a/b/run", size=999, mode=0o4777), entry("c", size=1, mode=0)))
    assert (tmp_path / "root/a/b/run").read_bytes() == b"x" * 999
    modes = [(tmp_path / "root" / name).stat().st_mode & 0o7777 for name in ("a/b/run", "c")]
    assert modes == [0o755, 0o644]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([entry("../escaped")], "outside the source"),
        ([entry("a/../../escaped")], "outside the source"),
        ([symlink("a", ".."), entry("a/escaped")], "both a file and a folder"),
        ([symlink("a", "../upload")], "leads outside"),
        ([symlink("a", "/nowhere")], "leads outside"),
        ([symlink("a", "b/.."), symlink("b", ".")], "leads outside"),
        ([symlink("d/a", "../b"), hard_link("c", "d/a")], "leads outside"),
        ([symlink("a", "b"), symlink("b", "a")], "cannot be followed"),
        ([hard_link("a", "../upload")], "outside the source"),
        ([hard_link("a", "missing")], "no earlier file"),
        ([symlink(name, "x") for name in "abcdef"], "more than 5"),
        ([entry("a", type=tarfile.CHRTYPE)], "special file"),
        ([entry("a", type=tarfile.FIFOTYPE)], "special file"),
        ([entry("a", size=500), entry("b", size=501)], "expands past"),
        ([entry(name) for name in "abcdef"], "more than 5"),
        ([entry("a/b/c/d/e/f")], "more than 5"),
        ([entry("a/" * 65)], "too long"),
        ([entry("a" * 300)], "cannot write"),
        ([entry("a"), entry("a/b")], "both a file and a folder"),
        ([entry("a", pax_headers={"comment": "x" * (2 << 20)})], "headers or padding"),
    ],
)
def test_a_bad_archive_is_refused_with_its_cause(unpack, tmp_path, members, cause):
    with pytest.raises(FailureError, match=cause) as raised:
        unpack(pack(*members))
    assert raised.value.failure.kind == Failure.BAD_INPUT
    assert {path.name for path in tmp_path.iterdir()} == {"root", "upload"}


def test_a_symbolic_link_may_come_before_its_target_or_have_none(unpack, tmp_path):
    unpack(pack(symlink("d/a", "../b"), entry("b", size=3), symlink("dangling", "missing")))
    assert (tmp_path / "root/d/a").read_bytes() == b"xxx"
    assert str((tmp_path / "root/dangling").readlink()) == "missing"


@pytest.mark.parametrize("link", [symlink, hard_link])
def test_a_later_file_replaces_a_link_and_not_its_target(unpack, tmp_path, link):
    unpack(pack(entry("a", size=1), hard_link("a", "./a"), link("b", "a"), entry("b", size=2)))
    assert [(tmp_path / "root" / name).read_bytes() for name in "ab"] == [b"x", b"xx"]


def test_an_absolute_name_is_refused(unpack, tmp_path):
    with pytest.raises(FailureError, match="outside the source"):
        unpack(pack(entry(os.fspath(tmp_path / "escaped"))))
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("end", [0, 20, -4])
def test_a_truncated_archive_is_refused(unpack, end):
    with pytest.raises(FailureError, match="not a readable gzipped tar"):
        unpack(pack(entry("a", size=900))[:end])


def test_the_limits_span_all_the_archives_of_an_upload(unpack):
    unpack(pack(entry("a", size=600)))
    with pytest.raises(FailureError, match="expands past"):
        unpack(pack(entry("b", size=600)))
