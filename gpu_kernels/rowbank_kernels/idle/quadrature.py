"""A few nodes that stand for a long sum of terms `weight / (root + exp(place))`.

The sum is a measure over the places, which is held as its Jacobi matrix: `centres` is the diagonal,
`links[1:]` lies beside it, and `links[0]` is the root of the total weight. Shifting every place or
scaling every weight is then trivial, and the matrix's eigenvalues are the nodes of Gauss's rule.
"""

import math
from typing import Any

from ..cpu.jit import inline

MOST_NODES = 24
_NEGLIGIBLE, _TOLERANCE = 1e-13, 5e-8  # Of the total weight.
_SWEEPS = 60  # For one eigenvalue. It takes two or three.


@inline
def add_term(centres: Any, links: Any, size: int, weight: float, place: float) -> int:
    """Add a term to a matrix of that size, beyond which it is zero. Returns the new size.

    The term comes in as a first row, and rotations carry it down until three diagonals are left.
    """
    above, bulge, centre, beside, reach = math.sqrt(weight), links[0], place, 0.0, 1.0
    for row in range(min(size + 1, MOST_NODES)):
        length = math.sqrt(above * above + bulge * bulge)
        reach *= (length / math.pi) ** 2 if row else 1.0
        if length == 0 or reach < _NEGLIGIBLE:  # No root could tell the rest from nothing.
            for rest in range(row, size):
                centres[rest] = links[rest] = 0.0
            return row
        cos, sin, old = above / length, bulge / length, centres[row]
        centres[row] = cos * cos * centre + 2 * cos * sin * beside + sin * sin * old
        above = cos * sin * (old - centre) + (cos * cos - sin * sin) * beside
        centre, links[row] = centre + old - centres[row], length
        bulge, beside = sin * links[row + 1], cos * links[row + 1]
    return min(size + 1, MOST_NODES)


@inline
def nodes_needed(centres: Any, links: Any, size: int) -> int:
    """A term has its poles pi away from the places, and the rule's error is that at a pole.

    It is tried opposite the measure's mean, and opposite the two nodes of its second rule.
    """
    middle, needed = (centres[0] + centres[1]) / 2, min(size, 1)
    half = math.sqrt((centres[0] - middle) ** 2 + links[1] ** 2)
    for place in (centres[0], middle - half, middle + half):
        pole, error, count = complex(place, math.pi), 1.0, 1
        ratio = pole - centres[0]
        while count < size:
            gain = links[count] ** 2 / (ratio.real**2 + ratio.imag**2)
            if (error := error * gain) < _TOLERANCE:
                break
            ratio, count = pole - centres[count] - gain * ratio.conjugate(), count + 1
        needed = max(needed, min(count, size))
    return needed


@inline
def solve(places: Any, links: Any, shares: Any, count: int) -> None:
    """Turn a matrix's diagonal into its nodes, by QR steps, and give the root of each's share."""
    for row in range(count):
        shares[row] = 0.0 if row else 1.0
    for last in range(count - 1, 0, -1):
        for _ in range(_SWEEPS):
            if not abs(links[last]) > 1e-9:
                break
            gap = (places[last - 1] - places[last]) / 2
            reach = math.copysign(math.sqrt(gap * gap + links[last] ** 2), gap)
            first = last - 1
            while first and abs(links[first]) > 1e-9:
                first -= 1
            above = places[first] - places[last] + links[last] ** 2 / (gap + reach)
            bulge = links[first + 1]
            for row in range(first, last):
                length = math.sqrt(above * above + bulge * bulge)
                cos, sin = (above / length, bulge / length) if length else (1.0, 0.0)
                upper, lower, link = places[row], places[row + 1], links[row + 1]
                if row > first:
                    links[row] = length
                places[row] = cos * cos * upper + 2 * cos * sin * link + sin * sin * lower
                places[row + 1] = upper + lower - places[row]
                above = cos * sin * (lower - upper) + (cos * cos - sin * sin) * link
                links[row + 1] = above
                if row + 1 < last:
                    bulge, links[row + 2] = sin * links[row + 2], cos * links[row + 2]
                one, other = shares[row], shares[row + 1]
                shares[row], shares[row + 1] = cos * one + sin * other, cos * other - sin * one
