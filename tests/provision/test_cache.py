import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from aenv_site.provision import ProvisionError, cache


def write_file(output, scratch):
    (output / "file").write_text("built")


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "locks")


def unpinned_entry(folder, number, age_s):
    entry = folder / f"thing.{number:016}"
    entry.mkdir(parents=True)
    os.utime(entry, (time.time() - age_s,) * 2)
    return entry


def test_concurrent_callers_share_one_build(empty_cache):
    builds = []

    def build(output, scratch):
        builds.append(output)
        write_file(output, scratch)

    with ThreadPoolExecutor(8) as pool:
        [entry] = set(pool.map(lambda _: cache.ensure("thing", ["recipe"], build), range(8)))
    assert len(builds) == 1
    assert (entry / "file").read_text() == "built"


def test_the_key_follows_the_content_of_the_recipe(empty_cache, tmp_path):
    script = tmp_path / "script"
    script.write_text("one")
    first = cache.ensure("thing", [script], write_file)
    assert cache.ensure("thing", [script.rename(tmp_path / "moved")], write_file) == first
    script.write_text("two")
    assert cache.ensure("thing", [script], write_file) != first
    assert cache.ensure("thing", ["ab", "c"], write_file) != cache.ensure("thing", ["a", "bc"], write_file)


def test_a_full_disk_is_named_and_leaves_nothing(empty_cache):
    def build(output, scratch):
        write_file(output, scratch)
        with open("/dev/full", "w") as full:
            full.write("more")

    with pytest.raises(ProvisionError, match=r"No space left.*AENV_CACHE_DIR"):
        cache.ensure("thing", [], build)
    assert visible(empty_cache) == []


def test_a_killed_build_is_cleared_and_done_again(empty_cache):
    program = """
import os, signal
from aenv_site.provision import cache
def build(output, scratch):
    (output / "file").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
cache.ensure("thing", [], build)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    entry = cache.ensure("thing", [], write_file)
    assert (entry / "file").read_text() == "built"
    assert visible(empty_cache) == [entry.name]


def test_superseded_entries_go_once_old_unless_in_use(empty_cache):
    in_use = cache.ensure("thing", ["in use"], write_file)
    os.utime(in_use, (1, 1))
    recent = unpinned_entry(empty_cache, 1, age_s=60)
    unpinned_entry(empty_cache, 2, age_s=cache.KEEP_SUPERSEDED_S + 60)
    current = cache.ensure("thing", ["current"], write_file)
    assert visible(empty_cache) == sorted([in_use.name, recent.name, current.name])


def test_only_the_latest_few_superseded_entries_stay(empty_cache):
    newest_first = [unpinned_entry(empty_cache, number, age_s=60 * number) for number in range(1, 10)]
    current = cache.ensure("thing", [], write_file)
    assert visible(empty_cache) == sorted(
        entry.name for entry in [current, *newest_first[: cache.KEEP_SUPERSEDED_COUNT]]
    )


def test_an_unusable_cache_folder_names_the_setting(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AENV_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(ProvisionError, match="AENV_CACHE_DIR"):
        cache.ensure("thing", [], write_file)
