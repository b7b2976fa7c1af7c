"""What the readings would be if a link were connected elsewhere, and since when it may be."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np

from gridinv.calibration.changes import Change
from gridinv.calibration.connections import Connections, Link, Move, Nodes
from gridinv.calibration.effects import Effect
from gridinv.calibration.segment import Segment
from gridinv.physics.arrays import Factors, Flags, Phasors, Reals
from gridinv.priors import rates
from gridinv.trained.parameters import ModelParameters

# A round weighs up to so many places that match by so many σ, and so many more. So many are
# weighed for one link.
_MOST_CLEAR, _CLEAR, _MOST_PLACES, _PLACES_EACH = 400, 4.0, 50, 3


class Moves:
    """The changes of connection that are worth weighing in one round.

    Args:
        known: With the `moves` made.
        rows: The length of the history.
    """

    def __init__(
        self, connections: Connections, params: ModelParameters, moves: Sequence[Move], rows: int
    ) -> None:
        self._connections, self._params, self._rows = connections, params, rows
        self._moves = {move.link: move for move in moves}
        self._buses = connections.moving(moves)
        self._factors = cache(lambda segment: Factors(segment.near.network.matrix))
        self._white = cache(self._whitened)

    def _present(self, link: Link) -> Nodes:
        return self._moves[link].present if link in self._moves else link.nodes

    def earlier(self, segment: Segment) -> Effect | None:
        """What the predictions lack, in the snapshots from before a link was as it is now."""
        parts = [
            self._effect(move.link, nodes, segment).times(share)
            for move in self._moves.values()
            for nodes, share in self._shares(move.link, move, segment).items()
            if nodes != move.present and share.any()
        ]
        return Effect.total(parts) if parts else None

    def changes(self, segment: Segment, suspects: Flags) -> Iterator[Change]:
        for move in self._moves.values():
            yield self._change(move.link, None)
        for link, nodes in self._likeliest(segment, suspects):
            odds, now = self._connections.odds(link, nodes), self._moves.get(link)
            for start, end in self._periods(link, nodes, segment):
                dated = -rates.DATED_CHANGE.cost * (end - start < self._rows)
                move = Move(link, nodes, start, end, odds + dated, end == self._rows)
                if move != now:
                    yield self._change(link, move)

    def _change(self, link: Link, move: Move | None) -> Change:
        now, sensors = self._moves.get(link), self._connections.sensors(link, self._buses)
        odds = (move.odds if move else 0) - (now.odds if now else 0)
        touches = frozenset([link, *np.flatnonzero(sensors).tolist()])
        effect = partial(self._difference, link, now, move)
        return Change(move, (now,) if now else (), odds, touches, effect)

    def _shares(self, link: Link, move: Move | None, segment: Segment) -> dict[Nodes, Reals]:
        """Where the link is in each snapshot."""
        if move is None:
            return {link.nodes: np.ones(len(segment.x))}
        inside = segment.during(move.start, move.end)
        return {move.nodes: inside, link.nodes: 1 - inside}

    def _difference(
        self, link: Link, old: Move | None, new: Move | None, segment: Segment
    ) -> Effect:
        shares: dict[Nodes, Reals] = defaultdict(lambda: np.zeros(len(segment.x)))
        for move, way in ((new, 1), (old, -1)):
            for nodes, share in self._shares(link, move, segment).items():
                shares[nodes] += way * share
        shares.pop(self._present(link), None)
        nothing = Effect(np.zeros((1, len(segment.inputs.checks))), np.zeros((1, len(segment.x))))
        parts = [self._white(link, k, segment).times(own) for k, own in shares.items() if own.any()]
        return Effect.total(parts or [nothing])

    def _whitened(self, link: Link, nodes: Nodes, segment: Segment) -> Effect:
        columns, series = self._effect(link, nodes, segment)
        return Effect(segment.whiten(columns), series)

    def _currents(self, link: Link, segment: Segment) -> Phasors:
        """What it draws at each of its nodes, (nodes, snapshots)."""
        now, network = self._present(link), segment.near.network
        if link.branch >= 0:
            branch = network.grid.branches[link.branch]
            rows = branch.admittance[[branch.nodes.index(node) for node in now]]
            return rows @ segment.x[:, branch.nodes].T
        currents = np.zeros((len(now), len(segment.x)), dtype=complex)
        for k in link.loads:
            way = np.subtract(*(np.equal(now, end) * 1 for end in network.grid.loads[k].port))
            currents += way[:, None] * segment.x[:, network.variables.loads[k]]
        return currents

    def _effect(self, link: Link, nodes: Nodes, segment: Segment) -> Effect:
        """Of a move from its present place.

        Its power is drawn at the other place, which all other sensors see. Its own voltmeters
        follow the voltage there, with the drop that its current causes.
        """
        now, checks = list(self._present(link)), segment.inputs.checks
        here, there = segment.x[:, now].T, segment.x[:, nodes].T
        port, drawn = _port(len(now)), self._currents(link, segment)
        moved = drawn * np.conj(port @ here / _nonzero(port @ there))
        own = self._connections.sensors(link, self._buses)[checks]
        columns = segment.by_mismatch[[*nodes, *now]] * ~own
        parts = [Effect.real_part(columns, np.vstack([moved, -drawn]))]
        unit = np.zeros((segment.x.shape[1], 2 * len(now)), dtype=complex)
        unit[[*now, *nodes], np.arange(unit.shape[1])] = 1
        there = there + self._factors(segment).solve(unit)[list(nodes)] @ np.vstack([drawn, -moved])
        groups = defaultdict(list)
        for k in np.flatnonzero(own & self._params.voltmeters[checks]).tolist():
            groups[self._across(link, checks[k])].append(k)
        for across, voltmeters in groups.items():
            before, column = np.abs(np.dot(across, here)), np.zeros((1, len(checks)))
            column[0, voltmeters] = segment.level[voltmeters] / _nonzero(before.mean())
            parts.append(Effect(column, (np.abs(np.dot(across, there)) - before)[None]))
        return Effect.total(parts)

    def _across(self, link: Link, sensor: int) -> tuple[float, ...]:
        """The link's voltage that a voltmeter behind it follows, as weights on its nodes."""
        connections, phasor = self._connections, self._params.views[sensor].phasor
        nodes, read = connections.grid.nodes, [node for node, _ in phasor]
        port = tuple(_port(len(link.nodes)).tolist())
        if link.what == "Transformer" or (len(link.nodes) <= 2 and len(read) == 2):
            return port
        if len(link.nodes) <= 2 and (len(link.nodes) == 1 or nodes[link.nodes[1]].phase[:1] == "n"):
            stepped = connections.transformer((read[0],)) != connections.transformer(link.nodes)
            return port if stepped and not link.alike else (1.0, 0.0)[: len(port)]
        signs = {nodes[node].phase: way for node, way in zip(read, (1.0, -1.0), strict=False)}
        own = tuple(signs.get(nodes[node].phase, 0.0) for node in link.nodes)
        return own if any(own) else port

    def _likeliest(self, segment: Segment, suspects: Flags) -> list[tuple[Link, Nodes]]:
        """By how well the voltage at each place matches what a link's voltmeters leave unexplained.

        A link with no voltmeter is tried on its other phases, sooner if its meters are suspect.
        """
        connections, count, ranked = self._connections, len(segment.rows), []
        every = np.flatnonzero(self._params.voltmeters)
        unexplained = segment.white_columns[every] @ segment.misfit.residuals[:count].T

        def voltages(places: Sequence[Nodes]) -> Reals:
            own = np.abs(segment.x[:count, np.array(places)] @ _port(len(places[0]))).T
            return own - own.mean(1, keepdims=True)

        shared = {key: voltages(own) for key, own in connections.places.items()}
        owners = {
            key: np.array([*map(connections.transformer, own)])
            for key, own in connections.places.items()
        }
        squares = {key: (own**2).sum(1) for key, own in shared.items()}
        for link in connections.links:
            sensors = connections.sensors(link, self._buses)
            voltmeters = np.flatnonzero(sensors & self._params.voltmeters)
            made = np.inf * (link in self._moves) if link in self._moves else 0.0
            if not (column := segment.white_columns[voltmeters].sum(0)).any():
                ranked += [(made + 4.0 * suspects[sensors].any(), link, own) for own in link.phases]
                continue
            here, left = voltages([self._present(link)])[0], unexplained[sensors[every]].sum(0)
            current = (
                np.abs(segment.x[:count, self._present(link)[0]]) ** -1
                * (
                    segment.x[:count, self._present(link)[0]]
                    * self._currents(link, segment)[0, :count].conj()
                ).real
            )
            current = (current - current.mean()) / _nonzero(current.std() * np.sqrt(count))
            probes = np.array([left - current * (current @ left), here, current]).T
            places, seen, size = list(link.phases), np.zeros((0, 3)), np.zeros(0)
            if places:
                own = voltages(places)
                seen, size = own @ probes, (own**2).sum(1)
            if link.alike in shared:
                other = np.flatnonzero(owners[link.alike] != connections.transformer(link.nodes))
                seen = np.vstack([seen, (shared[link.alike] @ probes)[other]])
                size = np.append(size, squares[link.alike][other])
            mine = here @ probes
            size += mine[1] - 2 * seen[:, 1] - (seen[:, 2] - mine[2]) ** 2
            match = (seen[:, 0] - mine[0]) / np.sqrt(
                size.clip(min=1e-30) * count * (column @ column)
            )
            for k in np.argsort(-match)[:_PLACES_EACH].tolist():
                nodes = (
                    places[k]
                    if k < len(places)
                    else connections.places[link.alike or ()][other[k - len(places)]]
                )
                ranked.append((made + match[k], link, nodes))
        ranked.sort(key=lambda own: -own[0])
        most = _MOST_PLACES + sum(own[0] > _CLEAR for own in ranked[:_MOST_CLEAR])
        made_ones = [(move.link, move.nodes) for move in self._moves.values()]
        return list(
            dict.fromkeys([*made_ones, *((link, nodes) for _, link, nodes in ranked[:most])])
        )

    def _periods(self, link: Link, nodes: Nodes, segment: Segment) -> Iterator[tuple[int, int]]:
        """The whole history; and its best end or beginning, if that fits better."""
        yield 0, self._rows
        count, whole = len(segment.rows), Move(link, nodes, 0, self._rows, 0, True)
        columns, series = self._difference(link, None, whole, segment)
        series, gram = series[:, :count], columns @ columns.T
        seen = columns @ segment.misfit.residuals[:count].T
        if link in self._moves:
            undone = self._difference(link, self._moves[link], None, segment)
            seen -= columns @ undone.columns.T @ segment.misfit.centred(undone.series)[:, :count]
        own = self._connections.sensors(link, self._buses) & self._params.voltmeters
        present = 1 - segment.missing[:, own].sum(1) / max(own.sum(), 1)
        each = (series * (seen - present * (gram @ series) / 2)).sum(0)
        series = series * present
        gains = []
        for order in (slice(None), slice(None, None, -1)):
            means = series[:, order].cumsum(1) / count
            gains.append(each[order].cumsum() / count + (means * (gram @ means)).sum(0) / 2)
        since, last = np.unravel_index(np.argmax(gains), (2, count))
        if gains[since][last] > max(gains[0][-1], 0) + 1:
            yield (
                (int(segment.rows[count - 1 - last]), self._rows)
                if since
                else (0, int(segment.rows[last]) + 1)
            )


def _port(width: int) -> Reals:
    """The weights that give the voltage across a link."""
    return np.array([1.0, -1.0, 0.0, 0.0, 0.0][:width])


def _nonzero(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) > 1e-9, values, 1)
