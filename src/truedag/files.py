"""Reading text files, and writing output atomically."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from truedag.errors import TruedagError, format_list

type PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 5_000_000
_TEMPORARY_PREFIX = ".truedag-"


def normalize_path(path: PathLike) -> Path:
    """Validate `path` and expand ~, which no shell does in Python or after `--output=`."""
    if not isinstance(path, str | os.PathLike) or not (text := os.fspath(path)) or "\0" in text:
        raise TruedagError(f"expected a file's path, not {path!r:.60}")
    return Path(os.path.expanduser(text))


def read_text(path: PathLike, max_length: int = MAX_TEXT_BYTES) -> str:
    """Read a UTF-8 file of at most `max_length` characters, or raise a TruedagError."""
    try:
        with open(normalize_path(path), encoding="utf-8-sig") as file:
            text = file.read(max_length + 1)
    except OSError as error:
        raise TruedagError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise TruedagError(f"{path} is not UTF-8 text", hint="Save it as UTF-8.") from None
    if len(text) > max_length:
        raise TruedagError(f"{path} is over the limit of {max_length:,} characters")
    return text


def check_extension(path: PathLike, allowed: Collection[str]) -> str:
    """Return the lower-case extension of `path` without its dot; it must be one of `allowed`."""
    extension = normalize_path(path).suffix.lower().removeprefix(".")
    if extension not in allowed:
        extensions = format_list((f".{suffix}" for suffix in allowed), "or", max_items=20)
        raise TruedagError(f"cannot infer the format of {path}", hint=f"End it in {extensions}.")
    return extension


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds."""
    target = _resolve_output_path(path)
    try:
        with tempfile.TemporaryDirectory(
            dir=target.parent, prefix=_TEMPORARY_PREFIX
        ) as temporary_directory:
            temporary_path = Path(temporary_directory, target.name)
            yield temporary_path
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
    except OSError as error:
        raise TruedagError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def create_directory_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary directory, whose files move to the directory `path` only on success.

    Raises
    ------
    TruedagError
        If `path` exists and is not an empty directory.
    """
    target = Path(os.path.realpath(normalize_path(path)))
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            message = f"{path} exists, and is not an empty directory"
            raise TruedagError(message, hint="Choose a new name.")
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target, prefix=_TEMPORARY_PREFIX) as directory:
            yield Path(directory)
            for file in Path(directory).iterdir():
                file.replace(target / file.name)
    except OSError as error:
        raise TruedagError(f"cannot write {path}: {error.strerror or error}") from None


def write_atomically(path: PathLike, content: str | bytes) -> None:
    """Write `content` to `path` completely, or leave `path` unchanged."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def remove_temporary_files(directory: Path) -> None:
    """Delete what `replace_atomically` left in `directory` when a process was killed."""
    for path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)


def check_writable(path: PathLike, extensions: Collection[str], *inputs: PathLike) -> None:
    """Refuse an output `path` that has the wrong extension, is not writable or is an input."""
    check_extension(path, extensions)
    target = _resolve_output_path(path)
    for source in map(normalize_path, inputs):
        if os.path.exists(target) and os.path.exists(source) and target.samefile(source):
            remedy = "Choose a new name."
            raise TruedagError(f"{path} is an input, and would be overwritten", hint=remedy)


def _resolve_output_path(path: PathLike) -> Path:
    target = Path(os.path.realpath(normalize_path(path)))
    if os.path.lexists(target):
        if not os.path.isfile(target):
            raise TruedagError(f"cannot write {path}: it is not a regular file")
        if not os.access(target, os.W_OK):  # a rename would replace it all the same
            raise TruedagError(f"cannot write {path}: it is read-only")
    if not os.access(target.parent, os.W_OK):
        raise TruedagError(f"cannot write {path}: its directory is missing or read-only")
    return target
