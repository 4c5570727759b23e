"""Energies and forces of molecules that differ in size, with no padding and no masks."""

from dataclasses import dataclass

import torch

import treevmap

torch.manual_seed(0)


@dataclass
class Molecule:
    positions: torch.Tensor
    charges: torch.Tensor


sizes = torch.randint(3, 12, (500,)).tolist()
molecules = [Molecule(torch.randn(atoms, 3), torch.randn(atoms)) for atoms in sizes]


def energy(molecule):
    offsets = molecule.positions[:, None] - molecule.positions
    closeness = (offsets.square().sum(-1) + 1).rsqrt()
    return (molecule.charges[:, None] * molecule.charges * closeness).triu(1).sum()


def forces(molecule):
    return -treevmap.grad(energy)(molecule).positions


got = treevmap.map_over(forces, molecules)  # one run for each number of atoms
mean_energy = treevmap.map_over(energy, molecules, reduce="mean")
print(f"{len(got)} molecules of {len(set(sizes))} sizes, mean energy {mean_energy:.3f}")

want = []
for molecule in molecules:
    positions = molecule.positions.clone().requires_grad_()
    want.append(-torch.autograd.grad(energy(Molecule(positions, molecule.charges)), positions)[0])
print(f"largest difference from a loop: {(torch.cat(got) - torch.cat(want)).abs().max():.1e}")
torch.testing.assert_close(got, want)
