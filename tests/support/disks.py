"""Disks that remember what was synced, so that a test can cut the power."""

import itertools
import os
import threading
from pathlib import Path

import apsw

from repertory.storage import JsonlStorage, SqliteStorage

_NUMBERS = itertools.count()


class SqliteDisk(apsw.VFS):
    """`before_sync` and `before_write` are called with the file's name, and may wait or raise."""

    def __init__(self, folder):
        self.name = f"test-disk-{next(_NUMBERS)}"
        super().__init__(self.name, "")
        self.folder = folder
        self.synced = {}
        self.syncing_threads = set()
        self.before_sync = self.before_write = lambda name: None

    def xOpen(self, name, flags):
        return _SqliteFile(self, name, flags)

    def xDelete(self, filename, syncdir):
        self.synced.pop(Path(filename).name, None)
        super().xDelete(filename, syncdir)

    def store(self, **options):
        return SqliteStorage(self.folder / "store.db", vfs=self.name, **options)

    def after_power_cut(self, folder):
        """The address of a copy that holds only what was synced."""
        _write_files(folder, self.synced)
        return str(folder / "store.db")


class _SqliteFile(apsw.VFSFile):
    def __init__(self, disk, name, flags):
        super().__init__("", name, flags)
        self.disk = disk
        self.name = Path(name.filename() if isinstance(name, apsw.URIFilename) else name or "").name

    def xWrite(self, data, offset):
        self.disk.before_write(self.name)
        super().xWrite(data, offset)

    def xSync(self, flags):
        self.disk.syncing_threads.add(threading.current_thread())
        self.disk.before_sync(self.name)
        size = self.xFileSize()
        self.disk.synced[self.name] = b"".join(
            self.xRead(min(1 << 16, size - at), at) for at in range(0, size, 1 << 16)
        )


class JsonlDisk:
    """Stands in for `os.fsync`. A file's content counts once it is synced, and its name once its folder is."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.syncing_threads = set()
        self.before_sync = lambda name: None
        self._contents = {}
        self._names = {}
        monkeypatch.setattr(os, "fsync", self._sync)

    def _sync(self, descriptor):
        inode = os.fstat(descriptor).st_ino
        names = {entry.name: entry.inode() for entry in os.scandir(self.folder)}
        self.syncing_threads.add(threading.current_thread())
        if inode == self.folder.stat().st_ino:
            self._names = names
        for name in [name for name in names if names[name] == inode]:
            self.before_sync(name)
            self._contents[inode] = (self.folder / name).read_bytes()

    def store(self, **options):
        return JsonlStorage(self.folder, **options)

    def after_power_cut(self, folder):
        _write_files(folder, {name: self._contents.get(inode, b"") for name, inode in self._names.items()})
        return f"jsonl:{folder}"


def _write_files(folder, files):
    folder.mkdir()
    for name, content in dict(files).items():
        (folder / name).write_bytes(content)
