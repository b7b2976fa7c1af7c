"""One step of the power flow in torch, from rough probes to readings and voltages.

The network is linear between its drives and its solution, so a step is the drives' elementwise law
and then one matrix product. Near-ideal elements and floating windings are solved away in float64
when that matrix is made. What is left maps currents to voltages and is well scaled, so float32
serves. A step leaves about a twentieth of the probes' error.
"""

from collections.abc import Callable
from math import degrees
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from gridinv.physics.arrays import Phasors, Reals
from gridinv.physics.meters import Meters
from gridinv.physics.network import Network

# Keeps the derivative of a magnitude finite at zero.
_TINY = 1e-24


class FlowStep:
    """The step for one switching state, in the type and on the device of `like`.

    Args:
        noise: The unit of each reading.
        reference: For each node shown, an angle that its own stays within 180° of.
        dense: Form that matrix, which can be compiled and differentiated. Otherwise each step is a
            sparse solve, which needs next to no memory or preparation.
    """

    def __init__(
        self, meters: Meters, noise: Reals, reference: Reals, like: Tensor, dense: bool
    ) -> None:
        def keep(array: np.ndarray) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(array)).to(like)

        def parts_of(groups: list[sparse.sparray]) -> Callable[[Any], Tensor]:
            """From what `drives` gives to the real and the imaginary part of each group @ x."""

            def of(x: Phasors) -> Tensor:
                phasors = ((group @ x.T).T for group in groups)
                return keep(np.hstack([part for u in phasors for part in (u.real, u.imag)]))

            if response is None:
                return of
            matrix = of(response)
            return lambda drives: drives @ matrix

        network, grid = meters.network, meters.network.grid
        self._loads, self._layout = len(grid.loads), grid.layout
        response = _response(network) if dense else None
        self._network = None if dense else network

        u, turn = meters.phasor, sparse.diags_array(np.exp(-1j * np.radians(meters.centre)))
        groups = [u[meters.magnitude_of], turn @ u[meters.angle_of]]
        groups += [u[meters.voltage_of], u[meters.current_of]]
        self._sensed, self._sensed_sizes = parts_of(groups), _sizes(groups)
        identity = sparse.eye_array(len(meters), format="csr")
        parts = [identity[meters.magnitudes], degrees(2) * identity[meters.angles]]
        parts += [meters.power.real.T, -meters.power.imag.T]
        read = meters.direct.indices
        self._direct = slice(read.min(), read.max() + 1) if len(read) else None
        if self._direct:
            parts.append(meters.direct[:, self._direct].T)
        self._assemble = keep(sparse.vstack(parts).toarray() / noise)
        self._offset = keep((meters.centre @ identity[meters.angles] + meters.constant) / noise)

        own = np.angle(network.no_load[grid.shown], deg=True)
        live = network.live[grid.shown]
        reference = np.where(live, reference + (own - reference + 180) % 360 - 180, reference)
        each = sparse.eye_array(network.variables.size, format="csr")
        turn = sparse.diags_array(np.exp(-1j * np.radians(reference)))
        groups = [turn @ each[grid.shown], *(each[own] for own in network.source_variables)]
        self._shown, self._shown_sizes = parts_of(groups), _sizes(groups)
        self._reference, self._dead = keep(reference), None if live.all() else keep(~live)

        self._probed = parts_of([network.probe])
        unserved = np.zeros(2 * network.probe.shape[0])
        unserved[: self._loads] = ~network.served
        self._unserved = keep(unserved)

    def drives(self, y: Tensor, moved: Tensor, probes: Tensor) -> Any:
        """The real features that the solution is linear in; or, unless dense, that solution.

        Args:
            moved: For each of the controls' probes, how far its control is from normal.
            probes: The real parts, then the imaginary ones.
        """
        at, loads, others = self._layout, self._loads, moved.shape[1]
        v_re, other_re, v_im, other_im = probes.split([loads, others] * 2, dim=1)
        square = torch.addcmul(v_re * v_re, v_im, v_im)
        p, q = y[:, at.p] / square, y[:, at.q] / square
        drawn = [torch.addcmul(p * v_re, q, v_im), torch.addcmul(p * v_im, q, v_re, value=-1)]
        parts = [*drawn, moved * other_re, moved * other_im, y[:, at.sources]]
        if self._network is None:
            return torch.cat(parts, dim=1)
        load_re, load_im, re, im, sources = (part.numpy(force=True) for part in parts)
        others = self._network.gain * (re + 1j * im)
        return self._network.respond(np.hstack([load_re + 1j * load_im, others, sources]))

    def probes(self, drives: Any) -> Tensor:
        return self._probed(drives) + self._unserved

    def readings(self, drives: Any, y: Tensor) -> Tensor:
        m_re, m_im, a_re, a_im, *terms = self._sensed(drives).split(self._sensed_sizes, dim=1)
        half_angle = (a_im / (_magnitude(a_re, a_im) + a_re)).atan()
        parts = [_magnitude(m_re, m_im), half_angle, *_power(*terms)]
        if self._direct:
            parts.append(y[:, self._direct])
        return torch.addmm(self._offset, torch.cat(parts, dim=1), self._assemble)

    def targets(self, drives: Any, y: Tensor) -> Tensor:
        """The magnitudes, the angles, the P and the Q fed in at each source node, and y."""
        re, im, *terms = self._shown(drives).split(self._shown_sizes, dim=1)
        vm = torch.addcmul(re * re, im, im)
        if self._dead is not None:
            vm, re = vm + _TINY, re + self._dead
        va = torch.add(self._reference, (im / re).atan_(), alpha=degrees(1))
        return torch.cat([vm.sqrt_(), va, *_power(*terms), y], dim=1)


def _sizes(groups: list[sparse.sparray]) -> list[int]:
    return [group.shape[0] for group in groups for _ in range(2)]


def _response(network: Network) -> Phasors:
    """The solution x that one unit of each of the features of `FlowStep.drives` causes."""
    each = network.respond(np.eye(network.feed.shape[1], dtype=complex))
    loads, others, sources = np.split(each, [len(network.grid.loads), network.probe.shape[0]])
    others = others * network.gain[:, None]
    return np.vstack([loads, 1j * loads, others, 1j * others, sources])


def _magnitude(re: Tensor, im: Tensor) -> Tensor:
    return (torch.addcmul(re * re, im, im) + _TINY).sqrt()


def _power(v_re: Tensor, v_im: Tensor, i_re: Tensor, i_im: Tensor) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of v · conj(i)."""
    return torch.addcmul(v_re * i_re, v_im, i_im), torch.addcmul(v_im * i_re, v_re, i_im, value=-1)
