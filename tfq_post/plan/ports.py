"""The types of a file's inputs and outputs."""

from collections.abc import Mapping
from typing import cast

from tfq_post.graph.model import Model, Use
from tfq_post.graph.names import Port, is_state, ports_of, resolve_state
from tfq_post.ops.targets import default_port_type
from tfq_post.plan.assignment import port_entries
from tfq_post.plan.plan import Plan
from tfq_post.recipe.entries import DataType
from tfq_post.recipe.recipe import Recipe


def port_types(model: Model, plan: Plan, recipe: Recipe) -> dict[Port, DataType]:
    """For each port that is float in `model`. Where the graph computes in another type, it is converted at the edge."""
    entries, feedback = port_entries(model, recipe), resolve_state(model, recipe.state)
    types: dict[Port, DataType] = {}
    for port in (port for port in ports_of(model) if port.tensor.is_float):
        inside = plan.stored.get(port.tensor) if port.role == "input" else plan.wanted.get(Use(port.graph, port.slot))
        if inside is None:
            types[port] = "float"
        elif port in entries and (stated := entries[port].type):
            types[port] = stated
        elif recipe.io is None and not plan.target.port_types and is_state(port, model, feedback):
            # A conversion at every step would add its error to the state again and again.
            types[port] = cast(DataType, inside.dtype)
        else:
            types[port] = default_port_type(recipe)
    return _with_one_output_type(types) if plan.target.takes_pixels else types


def _with_one_output_type(types: Mapping[Port, DataType]) -> dict[Port, DataType]:
    """MediaPipe takes outputs that are all uint8, or else all float."""
    outputs = [port for port in types if port.role == "output"]
    if all(types[port] == "uint8" for port in outputs):
        return dict(types)
    return {**types, **dict.fromkeys(outputs, cast(DataType, "float"))}
