"""Calls and replies between processes. One that cannot be pickled becomes its call's error."""

import io
import pickle
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from engine.contract import EngineError


def pack_call(method: str, arguments: tuple[Any, ...]) -> bytes:
    return pack((method, arguments))


def start_call(message: bytes, call: Callable[..., Future[Any]]) -> Future[Any]:
    try:
        method, arguments = _unpack(message)
    except EngineError as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed
    return call(method, *arguments)


def pack_reply(future: Future[Any]) -> bytes:
    """Waits for the future."""
    error = future.exception()
    try:
        return pack((future.result(), None) if error is None else (None, _portable(error)))
    except EngineError as failure:
        return pack((None, failure))


def deliver_reply(future: Future[Any], reply: bytes) -> None:
    try:
        result, error = _unpack(reply)
    except EngineError as failure:
        result, error = None, failure
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # The contract allows any mapping, and pickle refuses some, such as a MappingProxyType.
        if isinstance(value, Mapping):
            return dict, (), None, None, iter(value.items())
        return NotImplemented


def pack(content: object) -> bytes:
    try:
        _Pickler(buffer := io.BytesIO()).dump(content)
    except Exception as error:  # An object's own __reduce__ may raise anything.
        raise _pickling_error(error) from error
    return buffer.getvalue()


def _unpack(message: bytes) -> Any:
    try:
        return pickle.loads(message)
    except Exception as error:
        raise _pickling_error(error) from error


def _pickling_error(error: Exception) -> EngineError:
    return EngineError(
        f"A value cannot pass between the engine and a worker's process ({type(error).__name__}: "
        f"{error}). A plugin must put plain data in its records, and be the same on every host."
    )


def _portable(error: BaseException) -> BaseException:
    """An error that the parent can unpickle without importing a vendor's SDK."""
    if isinstance(error, EngineError):
        return error if type(error).__module__.startswith("engine.") else EngineError(str(error))
    return RuntimeError("In the worker process:\n" + "".join(traceback.format_exception(error)))
