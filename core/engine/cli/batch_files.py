"""The input and result files of a batch run. Neither is ever held in memory whole."""

import hashlib
import io
import itertools
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from engine._errors import ConfigError, RequestError

COPIED_KEYS = ("id", "custom_id", "metadata")

Record = dict[str, Any]


class Lines:
    """A file's lines that are not blank, with their numbers. It can be read more than once."""

    def __init__(self, path: Path, text: IO[str]) -> None:
        self.path, self._text = path, text

    def __iter__(self) -> Iterator[tuple[int, str]]:
        try:
            self._text.seek(0)
            yield from ((n, line) for n, line in enumerate(self._text, start=1) if line.strip())
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"Cannot read {self.path}: {error}. Save it as UTF-8.") from error


@contextmanager
def open_lines(path: Path, flag: str) -> Iterator[Lines]:
    with ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
            file.seek(0)
            encoding = json.detect_encoding(file.read(4))
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}. Check {flag}.") from error
        # An undecodable byte then fails its own line, and not the whole file.
        yield Lines(path, io.TextIOWrapper(file, encoding, errors="surrogateescape"))


def parse_line(line: str) -> Record:
    try:
        given = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise RequestError(
            f"It is not JSON ({cause}). Put one whole object on each line."
        ) from error
    if not isinstance(given, dict | str):
        raise RequestError('It is not an object. Write it as {"prompt": "Hi"}.')
    given = {"prompt": given} if isinstance(given, str) else given
    return {key: value for key, value in given.items() if value is not None}


def input_hash(value: object) -> str:
    """It does not depend on the JSON's whitespace or order of keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def back_up(results: Path) -> None:
    """Rename an earlier run's results to NAME.N.bak."""
    if not results.is_file() or not results.stat().st_size:
        return
    results = results.resolve()
    names = (results.with_name(f"{results.name}.{n}.bak") for n in itertools.count(1))
    kept = results.rename(next(name for name in names if not name.exists()))
    print(
        f"engine: the earlier results are now in {kept}. To continue a run, use --resume.",
        file=sys.stderr,
    )


def resume(results: Path, lines: Lines) -> set[int]:
    """The numbers of the input lines that have a result.

    Errors and a truncated last result are removed from the file, since their lines run again.
    """
    if not results.is_file():
        return set()
    results = results.resolve()
    with tempfile.TemporaryDirectory(dir=results.parent, prefix=".resume-") as folder:
        rewritten, hashes = Path(folder, results.name), {}
        with (
            open_lines(results, "--output") as earlier,
            rewritten.open("w", encoding="utf-8", errors="surrogateescape") as out,
        ):
            for line, result in _successes(earlier):
                hashes[result["line"]] = _hashes(result)
                print(line.strip(), file=out)
        unmatched = set(hashes)
        for number, line in lines:
            if number in hashes and _matches(line, *hashes[number]):
                unmatched.remove(number)
        if unmatched:
            raise ConfigError(
                f"The result for line {min(unmatched)} in {results} is not for that line of "
                f"{lines.path}. Resume with the same --input, or start anew without --resume."
            )
        shutil.copymode(results, rewritten)
        rewritten.replace(results)
    return set(hashes)


def _successes(results: Lines) -> Iterator[tuple[str, Record]]:
    for number, line in results:
        try:
            result = parse_line(line)
        except RequestError:
            if not line.endswith("\n") and '{"line": '.startswith(line[:9]):
                return
            result = {}
        match result:
            case {"line": int(), "error": _}:
                pass
            case {"line": int(), "outputs": list()}:
                yield line, result
            case _:
                raise ConfigError(
                    f"Line {number} of {results.path} is not a result of engine generate. "
                    "Check --output, or delete that line."
                )


def _hashes(result: Record) -> tuple[str | None, str, str]:
    copied = [result.get(key) for key in COPIED_KEYS]
    return result.get("input_hash"), input_hash(copied), input_hash(result.get("prompt"))


def _matches(line: str, whole: str | None, copied: str, prompt: str) -> bool:
    try:
        given = parse_line(line)
    except RequestError:
        return False
    if whole is not None:
        return whole == input_hash(given)
    # Release 1.0 wrote no hash, so compare what it repeated of the input.
    _, given_copied, given_prompt = _hashes(given)
    is_text = isinstance(given.get("prompt"), str)
    return given_copied == copied and (given_prompt == prompt or not is_text)
