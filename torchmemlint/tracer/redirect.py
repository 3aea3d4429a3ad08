"""Replaces the functions that take a path, so that the program sees the files through a `Shadow`."""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import stat
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .imports import after_import
from .journal import NEW
from .shadow import Entry, Shadow, failure, mode_of, real

Function = Callable[..., Any]
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_CAPABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)


class _Replacement:
    """Like the built-in function that it replaces, it pickles by name and does not bind as a method."""

    def __init__(self, module: ModuleType, name: str, action: Function) -> None:
        original = getattr(module, name)
        functools.update_wrapper(self, original)
        self.__module__, self._name, self._original, self._action = module.__name__, name, original, action

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        try:
            return self._action(self._original, *arguments, **options)
        except OSError as error:
            if error.filename is not None and arguments and _is_path(arguments[0]):
                error.filename = os.fspath(arguments[0])
            raise

    def __reduce__(self) -> str:
        return self._name


def _replace(owner: Any, name: str, action: Function) -> None:
    """`action` gets the original, and then the call's arguments."""
    original = getattr(owner, name, None)
    if original is None:
        return
    if isinstance(original, type):
        replacement: Any = _stand_in(original, action)
    elif isinstance(owner, type):
        replacement = functools.wraps(original)(lambda *arguments, **options: action(original, *arguments, **options))
        replacement = staticmethod(replacement) if name == "from_file" else replacement
    else:
        replacement = _Replacement(owner, name, action)
    for functions in _CAPABILITIES:
        if owner is os and original in functions:
            functions.add(replacement)
    setattr(owner, name, replacement)


def _stand_in(original: type, action: Function) -> Any:
    """Calling it runs `action`. To `isinstance`, and as a base class, it is the original."""

    class StandIn(type):
        def __new__(cls, name: str, bases: tuple[type, ...], table: dict[str, Any]) -> Any:
            if not bases:
                return super().__new__(cls, name, bases, table)
            return type(name, tuple(original if type(base) is cls else base for base in bases), table)

        def __call__(cls, *arguments: Any, **options: Any) -> Any:
            return action(original, *arguments, **options)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original)

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, original)

    return StandIn(original.__name__, (), {"__module__": original.__module__})


def _is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike)) and bool(os.fspath(value))


class _Listed:
    """An `os.DirEntry` that asks by name."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self._folder = name, folder if isinstance(folder, int) else None
        self.path = name if isinstance(folder, int) else os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._folder, follow_symlinks=follow_symlinks)

    def _is(self, test: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Listing(contextlib.AbstractContextManager["_Listing"]):
    def __init__(self, entries: list[_Listed]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Listed]:
        return self

    def __next__(self) -> _Listed:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


class _Python:
    """`open` and the functions of `os`, on which pathlib, shutil, NumPy, PIL and the rest are built."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._opened: dict[int, str] = {}

    def install(self) -> None:
        actions: dict[str, Function] = {
            **dict.fromkeys(("stat", "access", "chdir", "getxattr", "listxattr"), self._look),
            **dict.fromkeys(("lstat", "readlink"), functools.partial(self._look, follow=False)),
            **dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr", "removexattr"), self._change),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._rename),
            **{name: getattr(self, f"_{name}") for name in ("open", "listdir", "scandir", "mkdir", "symlink", "link")},
        }
        for name, action in actions.items():
            _replace(os, name, action)
        _replace(io, "open", self._open_file)
        _replace(io, "FileIO", self._open_file)
        builtins.open = io.open

    def _locate(self, path: Any, dir_fd: int | None = None, follow: bool = False) -> Entry:
        if not os.fspath(path):
            raise failure(errno.ENOENT, "")
        folder = "" if dir_fd is None else self._opened.get(dir_fd) or real.readlink(f"/proc/self/fd/{dir_fd}")
        return self._shadow.locate(os.path.join(folder, os.fsdecode(path)), follow)

    def _diverts(self) -> bool:
        self._shadow.journal.refresh()
        return self._shadow.journal.diverts

    def _open_file(self, original: Function, file: Any, *arguments: Any, **options: Any) -> Any:
        """By way of an opener, so that the file's `name` is the one that the program gave."""
        has_opener = options.get("opener") or len(arguments) >= (3 if isinstance(original, type) else 7)
        if _is_path(file) and not has_opener:
            options["opener"] = lambda path, flags: self._open(real.open, path, flags, 0o666)
        return original(file, *arguments, **options)

    def _open(
        self, original: Callable[..., int], path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        if not flags & (_WRITING | os.O_CREAT) and not self._diverts():
            descriptor = original(path, flags, mode, dir_fd=dir_fd)
            self._opened.pop(descriptor, None)
            return descriptor
        entry = self._locate(path, dir_fd, follow=not flags & (os.O_EXCL | getattr(os, "O_NOFOLLOW", 0)))
        if not mode_of(entry.actual):
            actual = self._shadow.for_creating(entry) if flags & os.O_CREAT else entry.actual
        elif flags & _WRITING and not (flags & os.O_EXCL and flags & os.O_CREAT):
            actual = self._shadow.for_changing(entry, keep_content=not flags & os.O_TRUNC)
        else:
            actual = entry.actual
        descriptor = original(actual, flags, mode)
        self._opened[descriptor] = entry.name
        return descriptor

    def _look(self, original: Function, path: Any, *arguments: Any, follow: bool = True, **options: Any) -> Any:
        if _is_path(path) and self._diverts():
            with contextlib.suppress(OSError):  # The original has its own way to say that the path is no good.
                actual = self._locate(path, options.get("dir_fd"), options.get("follow_symlinks", follow)).actual
                path = os.fsencode(actual) if isinstance(path, bytes) else actual
        return original(path, *arguments, **options)

    def _change(self, original: Function, path: Any, *arguments: Any, **options: Any) -> Any:
        if _is_path(path):
            entry = self._locate(path, options.get("dir_fd"), options.get("follow_symlinks", True))
            if (
                self._shadow.is_original(entry)
                and stat.S_ISDIR(mode_of(entry.actual))
                and original is not real.truncate
            ):
                return None
            path = self._shadow.for_changing(entry)
        return original(path, *arguments, **options)

    def _names(self, path: Any) -> list[Any] | None:
        """None where the real listing is the right one."""
        if not self._diverts():
            return None
        folder = self._locate(".", path) if isinstance(path, int) else self._locate(path, follow=True)
        states = self._shadow.journal.states.copy()
        if folder.name == folder.actual and all(
            s == NEW or os.path.dirname(n) != folder.name for n, s in states.items()
        ):
            return None
        names = [os.path.basename(entry.name) for entry in self._shadow.children(folder)]
        return [os.fsencode(name) for name in names] if isinstance(path, bytes) else names

    def _listdir(self, original: Function, path: Any = None) -> Any:
        names = self._names("." if path is None else path)
        return self._look(original, path) if names is None else names

    def _scandir(self, original: Function, path: Any = None) -> Any:
        folder = "." if path is None else path
        names = self._names(folder)
        if names is None and _is_path(path) and self._diverts() and stat.S_ISLNK(os.lstat(path).st_mode):
            names = os.listdir(path)  # The link may be one that the job has pointed elsewhere.
        return original(path) if names is None else _Listing([_Listed(folder, name) for name in names])

    def _mkdir(self, original: Function, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        self._shadow.make_folder(self._locate(path, dir_fd), mode)

    def _remove(self, original: Function, path: Any, *, dir_fd: int | None = None) -> None:
        self._shadow.remove(self._locate(path, dir_fd), is_folder=original is real.rmdir)

    def _rename(self, original: Function, src: Any, dst: Any, **options: Any) -> None:
        self._shadow.rename(self._locate(src, options.get("src_dir_fd")), self._locate(dst, options.get("dst_dir_fd")))

    def _link(self, original: Function, src: Any, dst: Any, **options: Any) -> None:
        source = self._locate(src, options.get("src_dir_fd"), options.get("follow_symlinks", True))
        self._shadow.link(source, self._locate(dst, options.get("dst_dir_fd")))

    def _symlink(self, original: Function, src: Any, dst: Any, *arguments: Any, **options: Any) -> None:
        original(src, self._shadow.for_creating(self._locate(dst, options.get("dir_fd"))), *arguments, **options)


class _Native:
    """Libraries that open files from C, C++ or Rust."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow

    def install(self) -> None:
        read, write = self._reading, self._writing
        table: dict[str, dict[str, Function]] = {
            "torch": {
                "_C.PyTorchFileWriter.__init__": _at(1, "", write),
                "_C.PyTorchFileReader.__init__": _at(1, "", read),
                "_C.ScriptModule.save": _at(1, "filename", write),
                "_C.ScriptFunction.save": _at(1, "filename", write),
                "_C.import_ir_module": _at(1, "", read),
                "UntypedStorage.from_file": _at(0, "filename", read),
            },
            "safetensors._safetensors_rust": {"serialize_file": self._serialize, "safe_open": _at(0, "filename", read)},
            "tokenizers": {"Tokenizer.save": _at(1, "path", write), "Tokenizer.from_file": _at(0, "path", read)},
            "cv2": {"imwrite": _at(0, "filename", write), "imread": _at(0, "filename", read)},
            "h5py": {"_hl.files.make_fid": self._open_hdf5},
            "sqlite3": dict.fromkeys(("connect", "dbapi2.connect"), _at(0, "database", self._database)),
        }
        for module, actions in table.items():
            after_import(module, functools.partial(_replace_all, actions))

    def _reading(self, path: str) -> str:
        entry = self._shadow.locate(path)
        return entry.actual if self._shadow.journal.diverts else path

    def _writing(self, path: str, keep_content: bool = False) -> str:
        return self._shadow.for_writing(self._shadow.locate(path), keep_content)

    def _serialize(self, original: Function, tensor_dict: Any, filename: Any, *arguments: Any, **options: Any) -> None:
        """safetensors writes to a temporary name beside the file, which a kill would leave behind."""
        original(tensor_dict, self._shadow.scratch(), *arguments, **options)
        os.replace(self._shadow.scratch(), filename)

    def _open_hdf5(self, original: Function, name: Any, mode: str, *arguments: Any, **options: Any) -> Any:
        if _is_path(name):
            path = os.fsdecode(name)
            name = os.fsencode(self._reading(path) if mode == "r" else self._writing(path, mode != "w"))
        return original(name, mode, *arguments, **options)

    def _database(self, path: str) -> str:
        if path.startswith((":memory:", "file:")):
            return path
        name = self._shadow.locate(path).name
        for suffix in ("-wal", "-shm", "-journal"):
            self._writing(name + suffix, keep_content=True)
        return self._writing(name, keep_content=True)


def _at(position: int, keyword: str, convert: Callable[[str], str]) -> Function:
    """An action that converts the path among a call's arguments."""

    def action(original: Function, *given: Any, **options: Any) -> Any:
        arguments = list(given)
        if position < len(arguments) and _is_path(arguments[position]):
            arguments[position] = convert(os.fsdecode(arguments[position]))
        elif _is_path(options.get(keyword)):
            options[keyword] = convert(os.fsdecode(options[keyword]))
        return original(*arguments, **options)

    return action


def _replace_all(actions: dict[str, Function], module: Any) -> None:
    for path, action in actions.items():
        *owners, name = path.split(".")
        _replace(functools.reduce(lambda owner, part: getattr(owner, part, None), owners, module), name, action)


def protect_files(folder: str) -> None:
    """For the rest of this process's life."""
    shadow = Shadow(folder)
    _Python(shadow).install()
    _Native(shadow).install()
