"""The disk cache's files give the right bytes or a miss, stay private, and stay within their limit."""

import errno
import os
import shutil
import stat
import time
from hashlib import sha256
from unittest import mock

import numpy as np
import pytest

from longstride.cache.offload import files as files_module
from longstride.cache.offload.files import CacheFiles

SIZE = 1000
FILE_SIZE = SIZE + files_module.CHECKSUM_BYTES


def key(number):
    return sha256(bytes([number])).digest()


def data(number):
    return np.random.default_rng(number).integers(256, size=SIZE, dtype=np.uint8)


def new_files(folder, model=0, max_files=100):
    files = CacheFiles(folder, key(200 + model), max_files * FILE_SIZE)
    files.create_folder()
    return files


def write(files, number):
    files.write(key(number), data(number), time.time_ns())


def is_hit(files, number):
    buffer = np.zeros(SIZE, np.uint8)
    is_read = files.read(key(number), buffer)
    assert not is_read or (buffer == data(number)).all()
    return is_read


def stored(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_files_are_private_and_found_after_a_restart(tmp_path):
    write(new_files(tmp_path / "cache"), 1)

    restarted = new_files(tmp_path / "cache")
    assert key(1) in restarted
    assert is_hit(restarted, 1)
    assert key(1) not in new_files(tmp_path / "cache", model=1)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}


@pytest.mark.parametrize("damage", ["bit", "short", "long", "other key", "other model", "link", "other user"])
def test_a_damaged_or_foreign_file_is_a_miss(tmp_path, monkeypatch, damage):
    files = new_files(tmp_path / "a")
    write(files, 1)
    [path] = stored(tmp_path / "a")
    content = path.read_bytes()

    if damage == "other user":
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    elif damage == "link":
        path.rename(tmp_path / "moved")
        path.symlink_to(tmp_path / "moved")
    elif damage.startswith("other"):
        other = new_files(tmp_path / "b", model=int(damage == "other model"))
        other.write(key(1 + (damage == "other key")), data(1), 0)
        stored(tmp_path / "b")[0].replace(path)
    else:
        changed = {"bit": bytes([content[0] ^ 1]) + content[1:], "short": content[:-1], "long": content + b"x"}
        path.write_bytes(changed[damage])

    assert not is_hit(files, 1)


def test_two_servers_stay_within_the_limit_and_keep_what_was_used_last(tmp_path):
    servers = [new_files(tmp_path, model, max_files=40) for model in range(2)]
    notes = next(tmp_path.glob("*/*")) / "notes.txt"
    notes.write_text("not ours")

    for number in range(150):
        write(servers[number % 2], number)
        servers[0].touch(key(0), time.time_ns())
        assert len(stored(tmp_path)) <= 40 + 1

    assert is_hit(servers[0], 0)
    assert not is_hit(servers[1], 1)
    assert all(is_hit(servers[number % 2], number) for number in range(120, 150))
    assert notes.exists()


def test_a_full_disk_or_a_kill_leaves_no_file_for_long(tmp_path):
    files = new_files(tmp_path)
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(os, "replace", side_effect=full), pytest.raises(OSError, match="No space"):
        write(files, 1)
    assert stored(tmp_path) == []

    with mock.patch.object(os, "replace", side_effect=SystemExit), pytest.raises(SystemExit):
        write(files, 1)
    [abandoned] = stored(tmp_path)
    assert key(1) not in new_files(tmp_path)

    os.utime(abandoned, (0, 0))
    new_files(tmp_path)
    assert stored(tmp_path) == []


def test_the_folder_may_be_deleted_while_it_is_in_use(tmp_path):
    files = new_files(tmp_path / "cache")
    write(files, 1)
    shutil.rmtree(tmp_path / "cache")

    assert not is_hit(files, 1)
    files.trim()
    files.create_folder()
    write(files, 2)
    assert is_hit(files, 2)
