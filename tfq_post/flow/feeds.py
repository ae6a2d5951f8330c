"""The samples of one run: for each entry of the model, those that calibrate and those that judge."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tfq_post.calibrate.samples import Drawer, Interface, Sample, made_up_samples, restarted
from tfq_post.calibrate.split import WildSample, find_wild, hold_out, in_canonical_order
from tfq_post.calibrate.spool import Spool
from tfq_post.errors import QuantizationError, suggest
from tfq_post.graph.model import Graph, Model, Signature
from tfq_post.options import Options
from tfq_post.plan.names import resolve_state

# Where the validation samples came from, as the report words it.
GIVEN, HELD_OUT, CALIBRATION, RANDOM = "validation_data", "held out", "calibration", "random"
_ENOUGH_TO_SEARCH = 48
# Outputs are held in memory until a metric has seen them all.
_MOST_OUTPUT_VALUES = 1 << 26


@dataclass
class Feed:
    entry: Signature
    interface: Interface
    calibration: list[Sample] = field(default_factory=list)
    held_out: list[Sample] = field(default_factory=list)  # real samples that calibration does not see
    validation: list[Sample] = field(default_factory=list)
    validation_origin: str = RANDOM
    wild: list[WildSample] = field(default_factory=list)
    searched: list[Sample] = field(default_factory=list)  # for a budget's search; none of them validates

    @property
    def guarding(self) -> list[Sample]:
        """The samples that decide between tuned and plain: those that a budget's final figure does not use."""
        return hold_out(self.held_out, 2)[0] if len(self.held_out) >= 2 * _ENOUGH_TO_SEARCH else self.held_out

    @property
    def ordinary(self) -> list[Sample]:
        """The calibration samples, less the wild ones."""
        numbers = {sample.number for sample in self.wild}
        return [sample for sample in self.calibration if sample.number not in numbers]


def draw_feeds(model: Model, data: Any, options: Options, calibrates: bool, judges: bool = True) -> dict[Graph, Feed]:
    """Unless it `calibrates`, all of `data` can validate; unless it `judges`, none is held out."""
    spool, feedback, feeds = Spool(), resolve_state(model, options.state), {}
    calibration_data = _by_entry(model, data, "data")
    validation_data = _by_entry(model, options.validation_data, "validation_data")
    for entry in model.entries:
        feed = feeds[entry.graph] = Feed(entry, Interface.of(entry, feedback))
        drawn: list[Sample] = []
        if (given := calibration_data.get(entry.graph)) is not None:
            drawn = in_canonical_order(Drawer(feed.interface, spool).draw(given, options.samples))
            feed.wild = find_wild(drawn)
        if (given := validation_data.get(entry.graph)) is not None:
            fitting = _MOST_OUTPUT_VALUES // max(sum(tensor.size for tensor in entry.graph.outputs), 1)
            cap = min(options.validation_samples, max(fitting, _ENOUGH_TO_SEARCH))
            feed.validation = Drawer(feed.interface, spool).draw(given, cap, "validation_data")
            feed.calibration, feed.held_out = drawn if calibrates else [], in_canonical_order(feed.validation)
            feed.validation_origin = GIVEN
        elif drawn:
            _divide(feed, drawn, calibrates, judges)
        else:
            feed.validation = made_up_samples(feed.interface, 4)
        if options.has_budget:
            _set_aside_for_search(feed)
    return feeds


def _set_aside_for_search(feed: Feed) -> None:
    searched, final = hold_out(feed.held_out, 2)
    feed.searched = searched if final else []
    feed.validation = final or feed.validation
    # Calibration samples flatter a tuned model a little, so they only make up the numbers.
    feed.searched += restarted(feed.ordinary[: max(_ENOUGH_TO_SEARCH - len(feed.searched), 0)])
    feed.searched = feed.searched or feed.validation


def _divide(feed: Feed, drawn: list[Sample], calibrates: bool, judges: bool) -> None:
    # One wild sample would drown every other in the validation figures.
    numbers = {sample.number for sample in feed.wild}
    ordinary = [sample for sample in drawn if sample.number not in numbers]
    if calibrates:
        feed.calibration, feed.held_out = hold_out(ordinary) if judges else (ordinary, [])
        feed.calibration += [sample for sample in drawn if sample.number in numbers]
    else:
        feed.held_out = ordinary
    feed.validation = feed.held_out or ordinary
    feed.validation_origin = HELD_OUT if feed.held_out else CALIBRATION


def _by_entry(model: Model, data: Any, what: str) -> dict[Graph, Any]:
    graphs = {signature.key: signature.graph for signature in model.signatures}
    entries = model.entries
    keyed = isinstance(data, Mapping) and data and (len(entries) > 1 or not set(data) & set(entries[0].input_names))
    if keyed and set(data) <= set(graphs):
        return {graphs[key]: value for key, value in data.items()}
    if len(entries) > 1 and data is not None:
        unknown = [key for key in data if key not in graphs] if isinstance(data, Mapping) else []
        stray = f" {unknown[0]!r} is none of them. {suggest(str(unknown[0]), graphs)}" if unknown else ""
        raise QuantizationError(
            f"The model has several signatures ({', '.join(map(repr, graphs))}), so {what} must be a dict "
            f"from signature to data.{stray}"
        )
    return {entries[0].graph: data}
