"""TorchRL's SAC loss maps over its critics with torch.vmap. `patch()` sends that to treevmap."""

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

import treevmap

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(6, 4), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(policy, ["observation"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    distribution_class=TanhNormal,
)
critic = ValueOperator(MLP(8, 1, num_cells=[32]), in_keys=["observation", "action"])
ends = torch.rand(64, 1) < 0.1
after = {"observation": torch.randn(64, 6), "reward": torch.randn(64, 1)}
batch = TensorDict(
    observation=torch.randn(64, 6),
    action=torch.rand(64, 2) - 0.5,
    next=after | {"done": ends, "terminated": ends},
    batch_size=[64],
)


def gradients(**options):
    torch.manual_seed(1)  # for the critics' weights and the actor's samples
    sac = SACLoss(actor, critic, num_qvalue_nets=10, target_entropy=-2.0, **options)
    SoftUpdate(sac, tau=0.005)
    losses = sac(batch.clone())
    sac.zero_grad()
    (losses["loss_actor"] + losses["loss_qvalue"]).backward()
    return torch.cat([p.grad.flatten() for p in sac.parameters() if p.grad is not None])


with treevmap.patch(chunk_size=4):  # four critics at a time, with no change to TorchRL
    got = gradients()

want = gradients(deactivate_vmap=True)  # TorchRL's own loop over the critics
print(f"largest difference from a loop: {(got - want).abs().max():.1e}")
torch.testing.assert_close(got, want)
