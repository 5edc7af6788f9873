"""Removes from a graph of values whatever no finite call can satisfy, so that a mask has no dead ends."""

from collections.abc import Iterator

from maskdecode.schema.shapes import Array, Object, Shape, Value
from maskdecode_kernels.machine.layout import MAX_DEPTH

NOTHING = Value([])
_NEVER = MAX_DEPTH + 1


def prune(values: list[Value]) -> None:
    """Sets each container's `depth`, and drops the shapes, keys and items that have no instance.

    `values` are in the order they were met, from a root that none of them leads back to. Any other value
    that they lead to is NOTHING or has a scalar.
    """
    depths = _shallowest(values)
    for value in values:
        value.shapes = [
            shape for shape in value.shapes if not isinstance(shape, Array | Object) or shape.depth < _NEVER
        ]
        for shape in value.shapes:
            if isinstance(shape, Object):
                _trim_object(shape, depths)
            elif isinstance(shape, Array):
                _trim_array(shape, depths)


def children(shape: Shape) -> list[Value]:
    if isinstance(shape, Object):
        return [*shape.properties.values(), *shape.extras.values()]
    return [*shape.prefix, shape.rest] if isinstance(shape, Array) else []


def reachable(root: Value) -> Iterator[Value]:
    """Parents first. A value's shapes may be replaced while it is the current one."""
    seen, queue = {root}, [root]
    for value in queue:
        yield value
        for shape in value.shapes:
            for child in children(shape):
                if child not in seen:
                    seen.add(child)
                    queue.append(child)


def _shallowest(values: list[Value]) -> dict[Value, int]:
    """A least fixed point. Round n settles every depth up to n, and children first settles a tree at once."""
    depths = dict.fromkeys([NOTHING, *values], _NEVER)
    changed = True
    while changed:
        changed = False
        for value in reversed(values):
            least = _NEVER
            for shape in value.shapes:
                if isinstance(shape, Object):
                    shape.depth = 1 + _deepest_key(shape, depths)
                elif isinstance(shape, Array):
                    shape.depth = 1 + _deepest_item(shape, depths)
                else:
                    least = 0
                    continue
                least = min(least, shape.depth)
            if least < depths[value]:
                depths[value] = least
                if value is not values[0]:  # nothing leads back to the root
                    changed = True
    return depths


def _deepest_item(shape: Array, depths: dict[Value, int]) -> int:
    if shape.max_items is not None and shape.min_items > shape.max_items:
        return _NEVER
    return max([depths.get(item, 0) for item in children(shape)[: shape.min_items]], default=0)


def _deepest_key(shape: Object, depths: dict[Value, int]) -> int:
    fewest = max(shape.min_properties, len(shape.required))
    if shape.max_properties is not None and fewest > shape.max_properties:
        return _NEVER
    deepest = max([depths.get(shape.properties[key], 0) for key in shape.required], default=0)
    missing = shape.min_properties - len(shape.required)
    if missing <= 0:
        return deepest
    optional = sorted(
        depths.get(value, 0) for key, value in shape.properties.items() if key not in shape.required
    )
    by_declared = optional[missing - 1] if missing <= len(optional) else _NEVER
    return max(deepest, min([by_declared, *(depths.get(value, 0) for value in shape.extras.values())]))


def _fits_inside(value: Value, depths: dict[Value, int]) -> bool:
    return depths.get(value, 0) < MAX_DEPTH


def _trim_array(shape: Array, depths: dict[Value, int]) -> None:
    for position, item in enumerate(children(shape)):
        if position == shape.max_items or not _fits_inside(item, depths):
            shape.prefix = shape.prefix[:position]
            shape.rest = NOTHING
            shape.max_items = position
            return


def _trim_object(shape: Object, depths: dict[Value, int]) -> None:
    full = shape.max_properties == len(shape.required)
    forbidden = {key for key, value in shape.properties.items() if depths.get(value, 0) >= MAX_DEPTH}
    if full:
        forbidden = shape.properties.keys() - shape.required
    if forbidden:
        forbidden |= {key for key, needs in shape.dependents.items() if needs & forbidden}
        shape.properties = shape.properties | dict.fromkeys(forbidden, NOTHING)
        shape.dependents = {key: needs for key, needs in shape.dependents.items() if key not in forbidden}
    if shape.extras:
        kept = {keys: value for keys, value in shape.extras.items() if _fits_inside(value, depths)}
        shape.extras = {} if full else kept
