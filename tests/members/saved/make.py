"""`python make.py RELEASE`, run with that release, saves a small ensemble in three ways."""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import treevmap


def save(release):
    torch.manual_seed(0)
    backbone = nn.Linear(3, 3)
    members = [nn.Sequential(backbone, nn.BatchNorm1d(3), nn.Linear(3, 2)) for _ in range(4)]
    x = torch.randn(5, 3)
    for number, member in enumerate(members):
        member(x * number)  # gives each member its own running statistics
        member.eval()
    ensemble = treevmap.stack(members)

    folder = Path(__file__).parent / release
    folder.mkdir()
    torch.save(ensemble, folder / "whole.pt")
    torch.save(ensemble.state_dict(), folder / "state_dict.pt")
    (folder / "whole.pickle").write_bytes(pickle.dumps(ensemble))
    torch.save((x, torch.stack([member(x).detach() for member in members])), folder / "by_loop.pt")


if __name__ == "__main__":
    save(sys.argv[1])
