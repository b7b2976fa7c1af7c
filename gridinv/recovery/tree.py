"""A radial four-wire network, as its meters see it. Units are volts, amperes and ohms.

Each line has a phase impedance z_p and a neutral impedance z_n. The drop along it on phase φ is

    z_p I_φ + z_n (I_a + I_b + I_c),

so its sequence impedances are Z1 = z_p and Z0 = z_p + 3 z_n. Each meter's current c is referred to
the angle of its own phase at the source. The drops at the meters are then Z c, where Z_ij adds up
the lines that the paths to i and to j share:

    Z_ij = Σ z_p [φ_i = φ_j] + z_n conj(t_i) t_j,    with t = exp(−2πj φ / 3).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gridinv.physics.arrays import Flags, Indices, Phasors, Reals

SOURCE = -1
TURNS = np.exp(-2j * np.pi / 3 * np.arange(3))
PRIMARY, TRANSFORMER, MAIN, SERVICE = range(4)
# No distribution transformer has less impedance, at 230 V: of one phase, and Z0 of three.
_STIFFEST_OHMS = 0.007, 0.0025
# Three-phase lines that never add up to this are a primary, with single-phase transformers on it.
_SHORTEST_MAINS_OHMS = 0.01


@dataclass(frozen=True, eq=False)
class Tree:
    """One tree for each source. The first nodes are the meters, and the others are joints.

    A line has the number of the node that it feeds. A meter feeds nothing, so its line is its
    service.

    Attributes:
        parent: Of each node, or `SOURCE`.
        phase: Of each meter, from 0 to 2.
        ohms: (nodes, 2). z_p and z_n of each line.
    """

    parent: Indices
    phase: Indices
    ohms: Phasors

    @property
    def meters(self) -> int:
        return len(self.phase)

    @cached_property
    def paths(self) -> Flags:
        """(nodes, lines). Whether a line lies between a node and its source."""
        paths = np.zeros((len(self.parent),) * 2, dtype=bool)
        nodes: Indices = np.arange(len(self.parent))
        above = nodes
        while len(nodes):
            paths[nodes, above] = True
            above = self.parent[above]
            nodes, above = nodes[above != SOURCE], above[above != SOURCE]
        return paths

    @property
    def feeds(self) -> Flags:
        """(meters, lines). Whether a meter is downstream of a line."""
        return self.paths[: self.meters]

    @property
    def roots(self) -> Indices:
        """The first line on each node's path."""
        return (self.paths & (self.parent == SOURCE)).argmax(axis=1)

    @cached_property
    def phases(self) -> Flags:
        """(lines, 3). The phases that each line feeds."""
        return self.feeds.T @ (self.phase[:, None] == np.arange(3))

    @cached_property
    def kinds(self) -> Indices:
        """The kind of each line. The transformer is the first that has a transformer's impedance.

        The primary's is small beside it, and a delta winding keeps it out of Z0 altogether.
        """
        several = self.phases.sum(axis=1) > 1
        ohms = np.abs(self.ohms[:, 0] + np.where(several, 3, 1) * self.ohms[:, 1])
        is_meter = np.arange(len(ohms)) < self.meters
        depth = several * np.abs(self.paths @ self.ohms.sum(axis=1))
        has_mains = (self.paths * depth[:, None]).max(axis=0) > _SHORTEST_MAINS_OHMS
        large = np.where(several, has_mains & (ohms > _STIFFEST_OHMS[1]), ohms > _STIFFEST_OHMS[0])
        passed = self.paths @ (is_meter | large)
        first = ~np.append(passed, False)[self.parent]
        return np.select([~passed, first, is_meter], [PRIMARY, TRANSFORMER, SERVICE], MAIN)

    @property
    def transformers(self) -> Indices:
        """The line that is each node's transformer, or `SOURCE` on the primary."""
        above = self.paths & (self.kinds == TRANSFORMER)
        return np.where(above.any(axis=1), above.argmax(axis=1), SOURCE)

    @cached_property
    def shared(self) -> Phasors:
        """(2, nodes, meters). The z_p and the z_n that a node's path shares with a meter's."""
        shared = np.zeros((2, len(self.parent) + 1, self.meters), dtype=complex)
        level = self.paths.sum(axis=1)
        for nodes in (np.flatnonzero(level == k) for k in np.unique(level)):
            own = self.ohms[nodes].T[..., None] * self.feeds.T[nodes]
            shared[:, nodes] = shared[:, self.parent[nodes]] + own
        return shared[:, :-1]

    @cached_property
    def matrix(self) -> Phasors:
        """Z."""
        return coupling(self.shared[:, : self.meters], self.phase, self.phase)

    def without(self, lines: Flags) -> "Tree":
        """The tree with these joints merged into their parents. Their impedance is dropped."""
        parent = self.parent.copy()
        while (skipped := (parent != SOURCE) & lines[parent]).any():
            parent[skipped] = self.parent[parent[skipped]]
        number = np.append(np.cumsum(~lines) - 1, SOURCE)
        return Tree(number[parent[~lines]], self.phase, self.ohms[~lines])

    def tidied(self) -> "Tree":
        """The same network, with no joint that feeds nothing or only one line."""
        tree = self.without(self.feeds.sum(axis=0) == 0)
        children = np.bincount(tree.parent + 1, minlength=len(tree.parent) + 1)[1:]
        ohms = tree.ohms.copy()
        for node in np.argsort(tree.paths.sum(axis=1)):
            if (above := tree.parent[node]) != SOURCE and children[above] == 1:
                ohms[node] += ohms[above]
        return replace(tree, ohms=ohms).without(children == 1)

    def by_phase(self, lines: Flags) -> "Tree":
        """The tree with a line for each phase in place of these lines, which are whole subtrees."""
        joints = np.flatnonzero(lines[self.meters :]) + self.meters
        copies = np.tile(np.append(np.arange(len(lines)), SOURCE), (3, 1))
        copies[:, joints] = len(lines) + np.arange(3 * len(joints)).reshape(3, -1)
        parent = self.parent.copy()
        parent[: self.meters] = copies[self.phase, parent[: self.meters]]
        parent = np.append(parent, copies[:, self.parent[joints]])
        return Tree(parent, self.phase, np.vstack([self.ohms, *[self.ohms[joints]] * 3])).tidied()

    def angles(self, volts: Reals, amps: Phasors) -> Reals:
        """Each voltage's angle from its source's, in radians, (snapshots, meters).

        `amps` is conj(S) / |V|, so each current is referred to its own voltage.
        """
        angles = np.zeros(volts.shape)
        for _ in range(2):
            drop = (amps * np.exp(1j * angles)) @ self.matrix.T
            angles = -np.arcsin((drop.imag / volts).clip(-0.5, 0.5))
        return angles


def coupling(shared: Phasors, rows: Indices, columns: Indices) -> Phasors:
    """Z between places on the phases `rows` and `columns`, given their shared z_p and z_n."""
    same = rows[:, None] == columns
    return shared[0] * same + shared[1] * np.outer(TURNS[rows].conj(), TURNS[columns])


def real_form(z: Phasors) -> Reals:
    """The matrix A for which Re(Z c) = A [Re c; Im c]."""
    return np.concatenate([z.real, -z.imag], axis=-1)
