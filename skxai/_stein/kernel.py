r"""The Stein kernel of a model's score function, as matrix products.

For points z and z' of dimension D with scores s and s', the Stein operator turns a
base kernel k into

    kappa = k s.s' + s.(dk/dz') + s'.(dk/dz) + trace(d2k / dz dz').

For a radial k = phi(r^2), with d = z - z' and r = |d|, that is

    kappa = phi s.s' - 2 phi' (d.(s - s') + D) - 4 phi'' r^2.

The mixed products z.s' + s.z' inside d.(s - s') would cost two matrix products.
With u = s - 2 gamma z they come from one:

    2 gamma (z.s' + s.z') = s.s' + 4 gamma^2 z.z' - u.u',

and for the RBF kernel the s.s' cancels too.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._kernels import inner, paired_inner, radial, squared_distances
from .._utils.blocks import Buffers
from .._utils.typing import Array, Matrix


class Scored(NamedTuple):
    """Points and their scores, as `SteinKernel.points` takes them."""

    z: Matrix
    s: Array
    projected: Array | None


class Points(NamedTuple):
    """What a kernel needs of some points. Each field has one row for each point."""

    z: Matrix
    #: z in the basis of the scores. None if that is the basis of z.
    projected: Array | None
    #: s, unless the kernel has no use for it.
    s: Array | None
    #: s - 2 gamma z, for radial kernels.
    u: Array | None
    #: |z|^2
    norms: Array
    #: z.s + D / 2, a point's half of the terms that need no matrix product.
    own: Array

    def take(self, rows: slice) -> "Points":
        """Select a run of points."""
        return Points(*(None if part is None else part[rows] for part in self))  # type: ignore[arg-type]


@dataclass(frozen=True)
class SteinKernel:
    """The Stein kernel built on ``"rbf"``, ``"imq"`` or ``"linear"``."""

    name: str
    gamma: float

    def points(self, z: Matrix, s: Array, projected: Array | None = None) -> Points:
        """Prepare points `z` with scores `s`.

        The scores may be coordinates in an orthonormal basis of a subspace. Then
        `projected` holds the coordinates of `z` in that basis.
        """
        along = z if projected is None else projected
        return Points(
            z,
            projected,
            s=None if self.name == "rbf" else s,
            u=None if self.name == "linear" else s - 2 * self.gamma * along,
            norms=paired_inner(z, z),
            own=paired_inner(along, s) + z.shape[1] / 2,
        )

    def __call__(self, a: Points, b: Points, buffers: Buffers | None = None) -> Array:
        """Return the kernel between each of the points `a` and each of `b`.

        The next call with the same `buffers` overwrites it.
        """
        gamma, held = self.gamma, buffers or Buffers()
        zz = inner(a.z, b.z, held.matmul("zz"))
        if self.name == "linear":
            zz *= inner(a.s, b.s, held.matmul("ss"))
            zz += a.own[:, None]
            zz += b.own
            return zz

        r2 = squared_distances(zz, a.norms, b.norms, held("r2", zz.shape, zz.dtype))
        phi = radial(self.name, r2, gamma, held("phi", zz.shape, zz.dtype))
        # Builds s.s' + 2 gamma (d.(s - s') + D), in place.
        terms = zz
        if a.projected is not None:
            terms = inner(a.projected, b.projected, held.matmul("zz"))
        terms *= -4 * gamma**2
        terms += inner(a.u, b.u, held.matmul("ss"))
        terms += 2 * gamma * a.own[:, None]
        terms += 2 * gamma * b.own
        if self.name == "rbf":
            r2 *= 4 * gamma**2
            terms -= r2
        else:
            ss = inner(a.s, b.s, held.matmul("ss"))
            phi2 = np.square(phi, out=held("phi2", phi.shape, phi.dtype))
            r2 *= 6 * gamma**2
            r2 *= phi2
            terms -= ss
            terms -= r2
            terms *= phi2
            terms /= 2
            terms += ss
        terms *= phi
        return terms
