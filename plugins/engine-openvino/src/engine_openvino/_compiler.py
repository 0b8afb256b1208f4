"""Turns a function over nodes into a compiled model, and runs that on arrays."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.contract import Bucket, Compiler, EngineError, WorkerConfig
from engine_openvino import _compile_cache
from engine_openvino._attention import CacheTensor
from engine_openvino._device import Device
from engine_openvino._openvino import Node, opset, ov


class OpenVinoCompiler(Compiler):
    """Inputs are arrays, `CacheTensor`, OpenVINO's tensors, and tuples of them.

    An array is copied, and its first axis may change in length. The others are written in place.
    `fn` gets a node for each, and returns one. It is not called if its graph is on disk.
    Parameters that it makes itself become `CompiledStep.variables`.
    """

    def __init__(self, config: WorkerConfig) -> None:
        self._device = Device(config)

    def compile(
        self,
        fn: Callable[..., Any],
        example_inputs: tuple[Any, ...],
        bucket: Bucket | None,
        cache_dir: Path,
    ) -> "CompiledStep":
        device = self._device
        model = _compile_cache.load(device.core, cache_dir)
        if model is None:
            model = _compile_cache.save(device.core, _trace(fn, example_inputs), cache_dir)
        return CompiledStep(device.compile(model), device, len(list(_leaves(example_inputs))))

    def fingerprint(self) -> str:
        device = self._device
        # The code's hash, since the graph can change while the version stays the same.
        code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        digest = hashlib.sha256(code).hexdigest()
        return repr((ov.get_version(), device.properties, digest))


class CompiledStep:
    """A compiled function. Its result is a view that lasts until the next call."""

    def __init__(self, compiled: Any, device: Device, arguments: int) -> None:
        self.compiled = compiled
        self._device = device
        self._request = compiled.create_infer_request()
        self._bound: list[Any] = [None] * arguments
        self.variables: dict[str, NDArray[np.float32]] = {}
        """By name. They start as zeros, and each call reads them in place."""
        for port in compiled.inputs[arguments:]:
            array = self.variables[port.get_any_name()] = np.zeros(port.shape, np.float32)
            self._request.set_tensor(port, ov.Tensor(array, shared_memory=True))

    def __call__(self, *inputs: Any) -> NDArray[np.float32]:
        for index, value in enumerate(_leaves(inputs)):
            if isinstance(value, np.ndarray):
                self._request.set_input_tensor(index, ov.Tensor(value))
            elif value is not self._bound[index]:
                if isinstance(value, CacheTensor):
                    self._bind(index, value)
                else:
                    self._request.set_input_tensor(index, value)
                self._bound[index] = value
        result: NDArray[np.float32] = self._request.infer(share_outputs=True)[0]
        return result

    def _bind(self, index: int, cache: CacheTensor) -> None:
        port = self.compiled.input(index)
        element_type = port.get_element_type()
        block = [size.get_length() for size in list(port.get_partial_shape())[1:]]
        if np.prod(block) * element_type.size != cache.block_bytes:
            raise EngineError(
                f"OpenVINO laid out the KV cache as {element_type.get_type_name()}{block}, which "
                "this plugin does not know. Try another --dtype, or --platform cpu."
            )
        if cache.tensor is None:
            cache.tensor = self._device.empty(element_type, [cache.num_blocks, *block])
        # A tensor in the GPU's memory can be set only by name.
        self._request.set_tensor(port.get_any_name(), cache.tensor)


def _trace(fn: Callable[..., Any], example_inputs: tuple[Any, ...]) -> Any:
    parameters = _parameters(example_inputs)
    leaves = list(_leaves(parameters))
    for index, example in enumerate(_leaves(example_inputs)):
        if isinstance(example, CacheTensor):
            leaves[index].output(0).set_names({f"kv_cache.{index}"})
    result = opset.result(fn(*parameters))
    return ov.Model([result], [*leaves, *_other_parameters(result, leaves)])


def _other_parameters(result: Node, known: list[Node]) -> Iterator[Node]:
    seen, waiting = {node.get_name() for node in known}, [result]
    while waiting:
        if (node := waiting.pop()).get_name() not in seen:
            seen.add(node.get_name())
            waiting += [value.get_node() for value in node.input_values()]
            if node.get_type_name() == "Parameter":
                yield node


def _parameters(example: Any) -> Node:
    if isinstance(example, tuple):
        return getattr(example, "_make", tuple)(map(_parameters, example))
    if isinstance(example, CacheTensor):
        return opset.parameter(ov.PartialShape.dynamic(4), ov.Type.dynamic)
    if isinstance(example, ov.Tensor):
        example = example.data
    return opset.parameter([-1, *example.shape[1:]] if example.ndim else [], example.dtype)


def _leaves(inputs: tuple[Any, ...]) -> Iterator[Any]:
    for value in inputs:
        if isinstance(value, tuple):
            yield from _leaves(value)
        else:
            yield value
