"""Fits a placement of experts on the first half of some routing, and scores it on the second.

    python benchmarks/placement.py ROUTING

ROUTING is a routing trace, or a .npy file of expert ids [request, step, layer, choice].
"""

import sys

import numpy as np

from pagedmoe.models.parallel.layout import contiguous_places
from pagedmoe.models.parallel.placement import fit_placement, imbalance, visits
from pagedmoe.paging.trace import read_trace


def main(path: str) -> None:
    if path.endswith(".npy"):
        recorded = np.load(path)
        ids, experts = recorded.reshape(-1, *recorded.shape[2:]).transpose(1, 0, 2), int(recorded.max()) + 1
    else:
        trace = read_trace(path)
        ids, experts = np.concatenate([step.expert_ids for step in trace.steps], 1), trace.experts
    fitted, scored = np.array_split(ids, 2, axis=1)
    print(f"Fitted on {fitted.shape[1]} tokens and scored on {scored.shape[1]}. Rows are sent for a token and layer.")
    print("devices  rows, contiguous  rows, placed  saved  busiest, contiguous  busiest, placed")
    for parts in (parts for parts in (2, 4, 8) if parts <= experts):
        both = np.tile(contiguous_places(experts, parts), (len(ids), 1)), fit_placement(fitted, experts, parts)
        # A token starts on any device alike, so one visit in `parts` is to its own.
        before, after = (visits(scored, places, parts) * (1 - 1 / parts) for places in both)
        loads = [imbalance(scored, places, parts) for places in both]
        print(f"{parts:7}{before:18.3f}{after:14.3f}{1 - after / before:7.1%}{loads[0]:21.2f}{loads[1]:17.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
