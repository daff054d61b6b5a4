"""The build cache: its bound, its locks, and the command that clears it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from commands import ROOT, fusewright, lines

from evaluator.build import cache
from evaluator.limits import GIB, MIB


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """A cache with room for three of `filled`'s entries."""
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FUSEWRIGHT_CACHE_GB", str(3.5 * MIB / GIB))
    return cache.cache_root()


def entry(number, kind="builds"):
    return cache.Entry(cache.cache_root() / kind / f"{number:032x}")


def write(folder):
    (folder / "object").write_bytes(os.urandom(MIB))


def filled(number):
    with (made := entry(number)).use() as folder:
        write(folder)
        made.mark_sound()
    os.utime(folder.with_suffix(".lock"), (number, number))  # so that the order needs no fine clock
    return made


def kept():
    return sorted(int(found.folder.name, 16) for kind in cache.KINDS for found in cache.entries(kind))


def test_the_least_recently_used_go_first():
    first, *_ = map(filled, (1, 2, 3))
    with first.use():
        first.mark_sound()
    assert kept() == [1, 2, 3]
    filled(4)
    assert kept() == [1, 3, 4]


def test_what_is_in_use_stays():
    shared = entry(2, "headers")
    with filled(1).use(), shared.share(lambda: write(shared.folder)):
        for number in range(3, 8):
            filled(number)
        assert kept() == [1, 2, 7]
        cache.clear()
        assert kept() == [1, 2]
    cache.clear()
    assert kept() == []


def test_a_shared_folder_is_filled_once():
    shared, fills = entry(1, "headers"), []

    def fill():
        fills.append(1)
        write(shared.folder)

    def read(_):
        with shared.share(fill):
            return (shared.folder / "object").stat().st_size

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(read, range(8))) == {MIB}
    assert len(fills) == 1


def test_a_failed_fill_leaves_nothing_for_the_next():
    shared = entry(1, "headers")

    def fail():
        write(shared.folder)
        raise RuntimeError

    with pytest.raises(RuntimeError):
        shared.share(fail)
    with shared.share((shared.folder / "second").touch):
        assert [path.name for path in shared.folder.iterdir()] == ["second"]


def test_a_killed_process_leaves_its_entry_counted_and_free():
    code = f"""
import os, pathlib
from evaluator.build.cache import Entry
with Entry(pathlib.Path({str(entry(1).folder)!r})).use() as folder:
    (folder / "object").write_bytes(os.urandom({MIB}))
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == -9
    assert entry(1).usage()[1] >= MIB
    with entry(1).use(wait=False) as folder:
        assert not any(folder.iterdir())


def test_clearing_copes_with_what_a_candidate_leaves_and_spares_all_else(root, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    write(outside)
    (notes := root / "builds/notes.txt").touch()
    with entry(1).use() as folder:
        (folder / "link").symlink_to(outside)
        (folder / "closed").mkdir(mode=0)
        subprocess.run(["mkdir", "-p", "d/" * 1200], cwd=folder, check=True)
    cache.clear()
    assert list((root / "builds").iterdir()) == [notes]
    assert (outside / "object").exists()


def test_the_command_reports_and_clears(root, tmp_path):
    filled(1)
    (before,) = lines(fusewright("cache", "--json", cwd=tmp_path))
    assert (before["path"], before["builds"], before["limit_bytes"]) == (str(root), 1, 3.5 * MIB)
    assert MIB <= before["bytes"] < 2 * MIB
    (after,) = lines(fusewright("cache", "--clear", "--json", cwd=tmp_path))
    assert (after["builds"], after["bytes"], after["freed_bytes"]) == (0, 0, before["bytes"])
    assert "(empty)" in fusewright("cache", cwd=tmp_path).stdout


@pytest.mark.parametrize("limit", ["lots", "-1", "nan"])
def test_a_bad_limit_is_named(limit, tmp_path):
    done = fusewright("cache", cwd=tmp_path, FUSEWRIGHT_CACHE_GB=limit)
    assert done.returncode == 2 and f"FUSEWRIGHT_CACHE_GB is '{limit}'" in done.stderr


def test_a_cache_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    done = fusewright("cache", cwd=tmp_path, FUSEWRIGHT_CACHE=str(tmp_path / "file"))
    assert done.returncode == 3 and "FUSEWRIGHT_CACHE" in done.stderr
