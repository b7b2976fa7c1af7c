"""The phases and the transformers that the utility has on record, as evidence and as names."""

from collections import Counter
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from gridinv.physics.arrays import Indices, Reals
from gridinv.recovery.tree import Tree

# −2 log of the odds of any one other value, where a record is right nine times in ten.
_AGAINST = 2 * np.log(0.9 / 0.05)
_ORDERS = np.array(list(permutations(range(3))))


@dataclass(frozen=True)
class Records:
    """For each meter: its phase from 0 to 2, or −1; and its transformer's name, or ""."""

    phase: Indices
    transformer: np.ndarray

    def letters(self, tree: Tree) -> Indices:
        """(lines, 3). The letter of each phase, as most of that source's records have it."""
        roots, given = tree.roots, np.flatnonzero(self.phase >= 0)
        votes = np.zeros((len(roots), 3, 3))
        np.add.at(votes, (roots[given], tree.phase[given], self.phase[given]), 1)
        votes[roots[: tree.meters], tree.phase, 0] += (
            1e-3 * (tree.phases[roots].sum(1) == 1)[: tree.meters]
        )
        return _ORDERS[votes[:, np.arange(3), _ORDERS].sum(axis=-1).argmax(axis=1)][roots]

    def names(self, tree: Tree) -> dict[int, str]:
        """For each transformer, the recorded name that most of its meters have, if it is free."""
        pairs = zip(
            tree.transformers[: tree.meters].tolist(), self.transformer.tolist(), strict=True
        )
        names = dict[int, str]()
        for (line, name), _ in Counter(pairs).most_common():
            if name and line not in names and name not in names.values():
                names[line] = name
        return names

    def costs(self, tree: Tree) -> Reals:
        """(3, lines, meters). What it costs to put a meter on a phase of a line."""
        letters = self.letters(tree).T[..., None]
        names = self.names(tree)
        named = np.array([names.get(line, "") for line in tree.transformers.tolist()])
        elsewhere = (self.transformer != "") & (named[:, None] != self.transformer)
        return _AGAINST * (((self.phase >= 0) & (letters != self.phase)).astype(float) + elsewhere)

    def held(self, tree: Tree) -> Reals:
        """What each meter's present place costs."""
        meters = np.arange(tree.meters)
        return self.costs(tree)[tree.phase, meters, meters]
