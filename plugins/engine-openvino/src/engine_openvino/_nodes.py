"""Shape operations on nodes. Only the first axis is dynamic."""

from engine_openvino._openvino import Node, opset, ov


def output(x: Node) -> Node:
    return x.output(0) if isinstance(x, ov.Node) else x


def shape_of_row(x: Node) -> tuple[int, ...]:
    return tuple(size.get_length() for size in list(output(x).get_partial_shape())[1:])


def reshape(x: Node, *row_shape: int) -> Node:
    """`x` as `[T, *row_shape]`. It replaces a reshape before it, since each node costs time."""
    if (source := output(x).get_node()).get_type_name() == "Reshape":
        x = source.input_value(0)
    if shape_of_row(x) == row_shape:
        return x
    return opset.reshape(x, [-1, *row_shape], special_zero=False)


def split(x: Node, sizes: list[int]) -> list[Node]:
    """Along the last axis."""
    return list(opset.variadic_split(x, len(shape_of_row(x)), sizes).outputs())


def narrow(x: Node, start: int, size: int) -> Node:
    """Along the last axis."""
    shape = shape_of_row(x)
    if size == shape[-1]:
        return x
    return opset.slice(x, [start], [start + size], [1], [len(shape)])


def concat(parts: list[Node], axis: int) -> Node:
    return opset.concat(parts, axis) if len(parts) > 1 else parts[0]
