"""Whole programs. Each function does its own imports and returns the rest, which is what is timed.

python -m benchmarks.cases.programs dmrg autolayout
"""

import importlib
import json
import sys
import time

import torch


def _heisenberg_operator():
    up, z = torch.tensor([[0.0, 1], [0, 0]]), torch.diag(torch.tensor([0.5, -0.5]))
    mpo = torch.zeros(5, 5, 2, 2)
    mpo[0, :4] = torch.stack([torch.eye(2), up, up.T, z])
    mpo[1:, 4] = torch.stack([up.T / 2, up / 2, z, torch.eye(2)])
    return mpo


def _lanczos(apply, start, steps=8):
    """The lowest eigenvalue of an operator, and its vector."""
    basis, diagonal, beside = [start / start.norm()], [], []
    while True:
        w = apply(basis[-1])
        diagonal.append((w * basis[-1]).sum())
        for v in basis:
            w = w - (w * v).sum() * v
        if w.norm() < 1e-10 or len(basis) == min(steps, start.numel()):
            break
        beside.append(w.norm())
        basis.append(w / beside[-1])
    matrix = torch.tensor(diagonal).diag() + torch.tensor(beside).diag(-1)
    energies, states = torch.linalg.eigh(matrix)
    return energies[0], sum(weight * v for weight, v in zip(states[:, 0], basis, strict=True))


def dmrg(sites=24, bonds=(16, 32, 64, 100, 100)):
    """Two-site DMRG for the Heisenberg chain: five equations, at ever other sizes."""

    def run(library):
        einsum = library.einsum
        torch.set_default_dtype(torch.float64)
        mpo = _heisenberg_operator()
        mps = [torch.randn(2 if i else 1, 2, 1 if i == sites - 1 else 2) for i in range(sites)]
        left, right = {0: torch.eye(5)[0].view(1, 5, 1)}, {sites: torch.eye(5)[4].view(1, 5, 1)}

        def grow_right(i):
            right[i] = einsum("auc,wxus,bsd,cxd->awb", mps[i], mpo, mps[i], right[i + 1])

        def update(i, bond, rightwards):
            equation = "awb,bstc,wxus,xyvt,dyc->auvd"
            energy, pair = _lanczos(
                lambda v: einsum(equation, left[i], v, mpo, mpo, right[i + 2]),
                einsum("asb,btc->astc", mps[i], mps[i + 1]),
            )
            u, s, vh = torch.linalg.svd(pair.reshape(2 * len(pair), -1), full_matrices=False)
            k = min(bond, int((s > 1e-8).sum()))
            u, vh = (u[:, :k], s[:k, None] * vh[:k]) if rightwards else (u[:, :k] * s[:k], vh[:k])
            mps[i], mps[i + 1] = u.reshape(-1, 2, k), vh.reshape(k, 2, -1)
            if rightwards:
                left[i + 1] = einsum("awb,auc,wxus,bsd->cxd", left[i], mps[i], mpo, mps[i])
            else:
                grow_right(i + 1)
            return energy

        for i in range(sites - 1, 0, -1):
            q, r = torch.linalg.qr(mps[i].flatten(1).T)
            mps[i - 1] = einsum("asb,cb->asc", mps[i - 1], r / r.norm())
            mps[i] = q.T.reshape(-1, *mps[i].shape[1:])
            grow_right(i)
        for bond in bonds:
            for rightwards in (True, False):
                for i in range(sites - 1)[:: 1 if rightwards else -1]:
                    energy = update(i, bond, rightwards)
        return float(energy)

    return run


def ccsd():
    """pyscf's `RCCSD` for water in cc-pVTZ, with `lib.einsum` replaced: dozens of equations."""
    from pyscf import gto, lib, scf
    from pyscf.cc import rccsd

    def run(library):
        def einsum(equation, *arrays, **_):
            return library.einsum(equation, *map(torch.as_tensor, arrays)).numpy()

        water = gto.M(atom="O 0 0 0; H 0 -0.757 0.587; H 0 0.757 0.587", basis="cc-pvtz", verbose=0)
        field = scf.RHF(water).run()
        lib.einsum = einsum
        return float(rccsd.RCCSD(field).run().e_tot)

    return run


def cp():
    """tensorly's CP decomposition of a 50^4 tensor, on its einsum backend: a few long calls."""
    import tensorly
    from tensorly.decomposition import parafac

    tensorly.set_backend("pytorch")
    tensorly.tenalg.set_backend("einsum")

    def run(library):
        type(tensorly.backend.BackendManager.current_backend()).einsum = staticmethod(
            library.einsum
        )
        weights, factors = parafac(
            torch.rand(50, 50, 50, 50), 32, 60, "random", tol=0, random_state=0
        )
        return float(tensorly.cp_norm((weights, factors)))

    return run


PROGRAMS = {program.__name__: program for program in (dmrg, ccsd, cp)}


def main(name, library_name):
    run = PROGRAMS[name]()
    torch.manual_seed(0)
    start = time.perf_counter()
    library = importlib.import_module(library_name)
    row = {"value": run(library), "seconds": time.perf_counter() - start}
    if library is not torch:
        stats = library.stats()
        names = ("tuned", "loaded", "untuned", "tuning_seconds", "compiling_seconds")
        row |= {name: getattr(stats, name) for name in names}
    print(json.dumps(row))


if __name__ == "__main__":
    main(*sys.argv[1:])
