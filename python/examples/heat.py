"""Heat flows through a plate from its hot top edge. Each rank has some of the columns.

nearwire run -n 4 -- python heat.py
"""

import numpy as np

import nearwire

ROWS, COLUMNS, TOLERANCE, HALO = 48, 48, 1e-2, 1

with nearwire.Endpoint() as ep:
    width = len(np.array_split(range(COLUMNS), ep.size)[ep.rank])
    plate = np.zeros((ROWS + 2, width + 2))
    plate[0] = 100
    # A neighbour, the column that it needs, and the column that it fills. Neither is contiguous.
    sides = [(ep.rank - 1, plate[:, 1], plate[:, 0]), (ep.rank + 1, plate[:, -2], plate[:, -1])]
    sides = [side for side in sides if 0 <= side[0] < ep.size]

    steps, change = 0, np.array([np.inf])
    while change[0] > TOLERANCE:
        receives = [ep.start_recv(peer, HALO, ghost) for peer, _, ghost in sides]
        sends = [ep.start_send(peer, HALO, edge) for peer, edge, _ in sides]
        nearwire.wait_all([*receives, *sends])
        new = (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]) / 4
        change[0] = np.abs(new - plate[1:-1, 1:-1]).max(initial=0)
        plate[1:-1, 1:-1] = new
        ep.allreduce(change, op="max")
        steps += 1

    if parts := ep.gather_pickled(0, plate[1:-1, 1:-1]):
        print(f"settled after {steps} steps, at a mean of {np.hstack(parts).mean():.4f} degrees")
