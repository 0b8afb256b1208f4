"""Recurrent layers as the CPU's paged operators, which update tables of slots in place."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from engine.contract import Batch, ConvSpec, RecurrenceSpec
from engine_openvino._nodes import output, shape_of_row
from engine_openvino._openvino import Node, incompatible_operator, opset, ov

# The operators save the state after each interval of tokens, and after a sequence's last.
_NO_INTERVAL = 1 << 30


class Slots(NamedTuple):
    """The last inputs of each operator: int32 arrays, or the graph's parameters for them."""

    query_start: Any
    slots: Any
    """For each sequence the slot to read, and then the one to write."""
    slots_start: Any
    past_lens: Any
    intervals: Any


def slot_bytes(spec: ConvSpec | RecurrenceSpec) -> int:
    return 4 * math.prod(_slot_shape(spec))


def allocate(spec: ConvSpec | RecurrenceSpec, num_slots: int) -> Any:
    """With one more slot, of zeros: the operators read a slot even at a sequence's start."""
    table = ov.Tensor(ov.Type.f32, [num_slots + 1, *_slot_shape(spec)])
    table.data[num_slots] = 0
    return table


def _slot_shape(spec: ConvSpec | RecurrenceSpec) -> tuple[int, ...]:
    if isinstance(spec, ConvSpec):
        return spec.channels, spec.kernel_size
    return spec.heads, spec.value_size, spec.key_size


def plan(batch: Batch, zero_slot: int) -> Slots:
    assert batch.read_slots is not None
    assert batch.write_slots is not None
    read = np.where(batch.past_lens == 0, np.int32(zero_slot), batch.read_slots)
    return Slots(
        query_start=batch.query_start,
        slots=np.stack([read, batch.write_slots], 1).ravel(),
        slots_start=np.arange(0, 2 * len(read) + 1, 2, dtype=np.int32),
        past_lens=batch.past_lens,
        intervals=np.full(len(read), _NO_INTERVAL, np.int32),
    )


class PagedRecurrence:
    """`engine.contract.Recur`, over the graph's parameters for the tables and the slots."""

    def __init__(self, core: Any, tables: Sequence[Node], slots: Slots) -> None:
        self._core = core
        self._tables = tables
        self._slots = slots

    def causal_conv(self, state: int, x: Node, weight: Node, bias: Node | None) -> Node:
        if bias is None:
            bias = opset.constant(np.empty(0, np.float32))
        inputs = x, self._tables[state], opset.unsqueeze(weight, 1), bias
        return self._operator("PagedCausalConv1D", inputs)

    def gated_delta_rule(
        self, state: int, q: Node, k: Node, v: Node, log_decay: Node, beta: Node
    ) -> Node:
        # The operator divides the queries by this, and they come scaled already.
        q = opset.multiply(q, np.float32(math.sqrt(shape_of_row(q)[-1])))
        inputs = q, k, v, self._tables[state], log_decay, beta
        attributes = 'fuse_qk_l2norm="false" q_l2_norm_eps="1e-6" k_l2_norm_eps="1e-6"'
        return self._operator("PagedGatedDeltaNet", inputs, attributes)

    def selective_scan(self, state: int, q: Node, k: Node, v: Node, dt: Node, a: Node) -> Node:
        return self._operator("PagedSelectiveSSM", (a, dt, k, v, q, self._tables[state]))

    def _operator(self, name: str, inputs: Sequence[Node], attributes: str = "") -> Node:
        """Python has no constructor for it, so it is read as a graph of its own and rewired."""
        outputs = [output(x) for x in (*inputs, *self._slots)]
        try:
            graph = self._core.read_model(_graph_xml(name, outputs, attributes).encode())
            node = graph.get_result().input_value(0).get_node()
            node.set_arguments(outputs)
            node.validate_and_infer_types()
        except RuntimeError as error:
            raise incompatible_operator(name) from error
        return node.output(0)


def _graph_xml(name: str, inputs: Sequence[Node], attributes: str) -> str:
    """One operator between parameters like `inputs` and a result, in OpenVINO's format."""
    count, layers, ports, edges = len(inputs), "", "", ""
    for index, value in enumerate(inputs):
        shape, element_type = value.get_partial_shape(), value.get_element_type().get_type_name()
        layers += (
            f'<layer id="{index}" name="input{index}" type="Parameter" version="opset1">'
            f'<data shape="{shape}" element_type="{element_type}"/>'
            '<output><port id="0" precision="UNSPECIFIED"/></output></layer>'
        )
        ports += f'<port id="{index}"/>'
        edges += f'<edge from-layer="{index}" from-port="0" to-layer="{count}" to-port="{index}"/>'
    return (
        f'<net name="{name}" version="11"><layers>{layers}'
        f'<layer id="{count}" name="{name}" type="{name}" version="extension"><data {attributes}/>'
        f'<input>{ports}</input><output><port id="{count}" precision="FP32"/></output></layer>'
        f'<layer id="{count + 1}" name="result" type="Result" version="opset1">'
        f'<input><port id="0"/></input></layer></layers><edges>{edges}'
        f'<edge from-layer="{count}" from-port="{count}" to-layer="{count + 1}" to-port="0"/>'
        "</edges></net>"
    )
