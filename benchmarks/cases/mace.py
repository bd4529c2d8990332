"""A MACE potential of the usual medium size, with random weights, as its users build it."""

import numpy as np
import torch


def forces_on_water(molecules=16):
    """Returns the function that computes the forces on a periodic box of water."""
    with torch.serialization.safe_globals([slice]):  # e3nn loads its constants as it is imported.
        import ase
        from e3nn import o3
        from mace import data, modules, tools

    block = modules.interaction_classes["RealAgnosticResidualInteractionBlock"]
    model = modules.MACE(
        r_max=5.0,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=3,
        interaction_cls=block,
        interaction_cls_first=block,
        num_interactions=2,
        num_elements=2,
        hidden_irreps=o3.Irreps("128x0e + 128x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        gate=torch.nn.functional.silu,
        atomic_energies=np.zeros(2),
        avg_num_neighbors=20.0,
        atomic_numbers=[1, 8],
        correlation=3,
    ).eval()
    side = 10.0
    positions = np.random.default_rng(0).uniform(0, side, (3 * molecules, 3))
    atoms = ase.Atoms("OH2" * molecules, positions, cell=[side] * 3, pbc=True)
    elements = tools.AtomicNumberTable([1, 8])
    graph = data.AtomicData.from_config(data.config_from_atoms(atoms), elements, cutoff=5.0)
    batch = next(iter(tools.torch_geometric.dataloader.DataLoader([graph])))
    return lambda: model(batch.to_dict(), training=False)["forces"].detach()
