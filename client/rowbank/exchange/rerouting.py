"""Gradients that are known row by row, such as those of a step that a move has overtaken."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from rowbank_proto.errors import Moved, TableNotFound

from ..job.job import Job
from ..job.session import Packer
from ..net.connection import View
from ..tables.catalog import Catalog
from .gradients import Contribution, StepGradients
from .inputs import Inputs
from .layout import Feature, Layout
from .lookup import Lookup, Request


def contribution_of(
    job: Job, layout: Layout, rows: Sequence[tuple[ArrayLike, ArrayLike]]
) -> Contribution:
    """Each feature's ids and their gradients, as if a lookup had had one bag for each id."""
    ids, gradients = ([np.asarray(part).ravel() for part in own] for own in zip(*rows))
    strides = np.array([len(own) for own in ids])
    bags = (np.concatenate(ids), np.arange(strides.sum() + 1), strides)
    inputs = Inputs(tuple(layout.names), *bags, torch.device("cpu"))
    route = Lookup(job, layout, Request(inputs, blocks=True), True).route
    return Contribution(0, route, np.concatenate(gradients))


def packer_for(catalog: Catalog, gradients: StepGradients, view: View) -> Packer:
    """What frames the gradients for the cells that their tables have in that view."""
    parts = gradients.parts()
    if all(own.route.layout.switches == view.switches for own, _ in parts):
        return gradients.pack
    catalog.catch_up()
    hypers = {}
    for own, hyper in parts:
        for (table, then), row in zip(own.route.layout.records.items(), hyper):
            if table.record.generation != then.generation:
                raise TableNotFound(f"table {table.name!r} was replaced in the middle of a step")
            hypers[table] = [*row[:-1], np.inf]  # The elements have been bounded already.
    layout = Layout(catalog, [Feature(table.name, table.name, table) for table in hypers])
    if layout.switches != view.switches:
        raise Moved("the tables have moved again")
    sums = gradients.by_table()
    joined = contribution_of(catalog.job, layout, [sums[table.name] for table in hypers])
    # The sums are unscaled, but FP16 on the wire still needs to know the loss scale.
    unscale = max(own.unscale for own, _ in parts) or 1.0
    joined = joined._replace(unscale=unscale)
    return StepGradients([joined], 1 / unscale, [np.array(list(hypers.values()))]).pack
