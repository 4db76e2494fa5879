"""Views that take a tensor's bytes as another dtype.

A run tracks cells of the dtype that was allocated, so an instruction on such views is restated in those.
"""

from dataclasses import replace

from basalt_cert.proofs.nki import views
from basalt_cert.proofs.nki.machine import Coords, Flow, Tensor, all_lanes, current
from basalt_cert.proofs.nki.stops import Unmodelled
from basalt_cert.proofs.nki.terms import Truth, every


def in_cells(target: Tensor, flows: list[Flow]) -> tuple[Tensor, list[Flow]]:
    flows = [flow._replace(source=_cells_of(flow.source)) if flow.source.cast else flow for flow in flows]
    own, seen, rank = target.storage.dtype.itemsize, target.dtype.itemsize, len(target.shape)
    if seen > own:
        flows = [flow._replace(source=_repeated(flow.source, rank, seen // own)) for flow in flows]
    elif seen < own:
        _require_whole_cells(target, own // seen)
        flows = [flow._replace(source=_grouped(flow.source, rank, own // seen)) for flow in flows]
        groups = _grouped(target, rank, own // seen)
        target = views.remap(groups, groups.shape[:-1], lambda at: (*at, 0))
    return _cells_of(target), flows


def _cells_of(view: Tensor) -> Tensor:
    """A wider element becomes a further axis over its cells, and a narrower one the cell that it is in."""
    own, seen = view.storage.dtype.itemsize, view.dtype.itemsize
    if own == seen:
        return view
    wide = view if seen < own else _repeated(view, len(view.shape), seen // own)

    def locate(at: Coords) -> Coords:
        *front, last = wide.locate(at)
        return (*front, last * seen // own + (at[-1] if seen > own else 0))

    return replace(wide, layout=(*view.layout[:-1], view.layout[-1] * seen // own), locate=locate, cast=None)


def _repeated(view: Tensor, axis: int, count: int) -> Tensor:
    shape = (*view.shape[:axis], count, *view.shape[axis:])
    return views.remap(view, shape, lambda at: at[:axis] + at[axis + 1 :])


def _grouped(view: Tensor, rank: int, count: int) -> Tensor:
    """Axis `rank - 1` in groups of `count`, with a further axis over the members of a group."""
    axis = rank - 1
    shape = (*view.shape[:axis], view.shape[axis] // count, *view.shape[rank:], count)
    return views.remap(view, shape, lambda at: (*at[:axis], at[axis] * count + at[-1], *at[rank:-1]))


def _require_whole_cells(target: Tensor, count: int) -> None:
    def is_in_order(at: Coords) -> Truth:
        start = target.locate((*at[:-1], 0))[-1]
        return every(start % count == 0, target.locate(at)[-1] == start + at[-1])

    if not (
        target.live is all_lanes
        and target.shape[-1] % count == 0
        and current().holds_for_all(target.shape, is_in_order)
    ):
        raise Unmodelled(f"a write to a part of each {target.storage.dtype} element is not modelled")
