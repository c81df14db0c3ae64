"""Expert Coupling: puts experts that tokens choose together on one device, so that a token visits fewer devices."""

import logging

import numpy as np

from ...common.errors import UserError
from ...paging.trace import read_trace
from ..architecture import Architecture
from .layout import Placement, contiguous_places

SLACK = 0.05  # A device's load may be this much over the mean at no cost.

_OVERLOAD_COST = 4  # In visits, of each choice by which a device is over that.
_MOST_TOKENS = 8192

_log = logging.getLogger(__name__)


def read_placement(path: str, architecture: Architecture, parts: int) -> Placement | None:
    """Fitted on a routing trace, for experts that are spread over `parts` devices."""
    trace, own = read_trace(path), architecture.without_drafter().routing_sizes[:2]
    if (trace.layers, trace.experts) != own:
        raise UserError(
            f"--expert_placement={path} has {trace.layers} layers of {trace.experts} experts, but the model has "
            f"{own[0]} of {own[1]}; record a trace of this model with --routing_trace"
        )
    if parts == 1:
        _log.warning("--expert_placement changes nothing, as every device has all the experts on this mesh")
        return None
    ids = np.concatenate([step.expert_ids for step in trace.steps], axis=1)
    ids = ids[:, :: -(-ids.shape[1] // _MOST_TOKENS)]
    places = fit_placement(ids, trace.experts, parts)
    before = visits(ids, np.tile(contiguous_places(trace.experts, parts), (len(ids), 1)), parts)
    _log.info("Placed experts: in the trace, a token visits %.2f devices, not %.2f", visits(ids, places, parts), before)
    return tuple(map(tuple, places.tolist()))


def fit_placement(expert_ids: np.ndarray, experts: int, parts: int) -> np.ndarray:
    """[L, E] as in `Placement`, from `expert_ids` [L, T, K]. Each device keeps its count of experts."""
    return np.stack([_fit_layer(ids, experts, parts) for ids in expert_ids])


def visits(expert_ids: np.ndarray, places: np.ndarray, parts: int) -> float:
    """The devices that a token's experts are on, on average over tokens and layers."""
    return float((_choices_by_device(expert_ids, places, parts) > 0).sum(2).mean())


def imbalance(expert_ids: np.ndarray, places: np.ndarray, parts: int) -> float:
    """The busiest device's choices over the mean device's, on average over layers."""
    loads = _choices_by_device(expert_ids, places, parts).sum(1)
    return float((loads.max(1) / loads.mean(1)).mean())


def _choices_by_device(expert_ids: np.ndarray, places: np.ndarray, parts: int) -> np.ndarray:
    """[L, T, parts]"""
    homes = np.take_along_axis(places[:, None] // -(-places.shape[1] // parts), expert_ids, 2)
    return (homes[..., None] == np.arange(parts)).sum(2)


def _fit_layer(expert_ids: np.ndarray, experts: int, parts: int) -> np.ndarray:
    """Swaps pairs of experts until no swap helps. Every figure is a whole number, so all processes end alike."""
    chosen = np.zeros((len(expert_ids), experts), np.float32)
    np.put_along_axis(chosen, expert_ids, 1, 1)
    places, size = _grown_places(chosen, parts), -(-experts // parts)
    limit = np.ceil((1 + SLACK) * expert_ids.size / parts)
    while (costs := _swap_costs(chosen, homes := places // size, parts, limit)).min() < 0:
        while costs.min() < 0:  # Swaps between different pairs of devices do not affect each other.
            first, second = np.unravel_index(costs.argmin(), costs.shape)
            places[[first, second]] = places[[second, first]]
            touched = np.isin(homes, homes[[first, second]])
            costs[touched] = costs[:, touched] = 0
    return places


def _grown_places(chosen: np.ndarray, parts: int) -> np.ndarray:
    """Fills each device from its most used expert, with those chosen beside it more often than chance would have it.

    Swaps alone cannot mend groups that are spread over three or more devices in a ring.
    """
    together, experts = (chosen.T @ chosen).astype(np.int64), chosen.shape[1]
    uses, size = together.diagonal(), -(-experts // parts)
    coupling, places = together * len(chosen) - np.outer(uses, uses), np.full(experts, -1, np.int32)
    for place in contiguous_places(experts, parts):
        free = np.flatnonzero(places < 0)
        worth = coupling[places // size == place // size].sum(0) if place % size else uses
        places[free[worth[free].argmax()]] = place
    return places


def _swap_costs(chosen: np.ndarray, homes: np.ndarray, parts: int, limit: float) -> np.ndarray:
    """[E, E] how much a swap would add to the visits and the cost of overload. `chosen` is [T, E]."""
    counts = chosen @ np.eye(parts, dtype=np.float32)[homes]
    alone = chosen * (counts[:, homes] == 1)  # The token visits this expert's device for it alone.
    joining = (chosen.T @ (counts == 0).astype(np.float32))[:, homes]
    # A token that chose both experts still visits both devices.
    moved = joining - alone.sum(0)[:, None] + alone.T @ chosen
    uses, excess = chosen.sum(0), (counts.sum(0) - limit)[homes, None]
    moved += _OVERLOAD_COST * (np.maximum(excess + uses - uses[:, None], 0) - np.maximum(excess, 0))
    return np.where(homes == homes[:, None], 0, moved + moved.T)
