import dataclasses
import subprocess
import sys
import types
import weakref

import pytest
import torch
from support import chunk_length
from tensordict import TensorDict
from tensordict.nn import (
    EnsembleModule,
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torch import vmap as imported_earlier
from torch.func import hessian, jacfwd, jacrev
from torch.testing import assert_close
from torchrl.data import Bounded
from torchrl.modules import (
    MLP,
    LSTMModule,
    MultiAgentMLP,
    ProbabilisticActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import SACLoss
from torchrl.objectives.value import GAE

import treevmap
from treevmap.transforms import patching


def is_patched():
    try:
        imported_earlier(lambda p: p.x)(types.SimpleNamespace(x=torch.ones(2)))
    except ValueError:
        return False
    return True


def test_block_nesting_and_undo_in_any_order():
    found = torch._functorch.apis.vmap_impl
    with pytest.raises(KeyError), treevmap.patch():
        with treevmap.patch():
            assert torch.func.vmap(lambda x, func: x * func)(torch.ones(2), func=2).sum() == 4
        assert is_patched()
        raise KeyError
    assert not is_patched()
    first, second = treevmap.patch(), treevmap.patch()
    first.undo()
    first.undo()
    assert is_patched()
    second.undo()
    assert torch._functorch.apis.vmap_impl is found


@pytest.mark.parametrize("order", ["tensordict, treevmap", "treevmap"])
def test_import_order_and_side_effects(order):
    program = f"""
import sys, torch
before = torch._functorch.apis.vmap_impl, len(torch.utils._pytree.SUPPORTED_NODES)
import {order}
if "{order}" == "treevmap":
    assert treevmap.vmap(lambda d: d["x"])({{"x": torch.ones(2)}}).shape == (2,)
    assert "tensordict" not in sys.modules and torch._functorch.apis.vmap_impl is before[0]
treevmap.patch()
import tensordict
td = tensordict.TensorDict(a=torch.zeros(7, 3), batch_size=[7])
assert torch.vmap(lambda t: t, chunk_size=3)(td).batch_size == (7,)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def with_and_without(work, monkeypatch):
    """The results of `work`, which must really go through treevmap when patched."""
    calls = []
    monkeypatch.setattr(patching, "vmap", lambda *a, **k: calls.append(1) or treevmap.vmap(*a, **k))
    torch.manual_seed(0)
    want = work()
    torch.manual_seed(0)
    with treevmap.patch():
        got = work()
    assert calls
    return got, want


@pytest.mark.parametrize("transform", [jacrev, jacfwd, hessian, lambda f: jacrev(f, chunk_size=2)])
def test_transforms(transform, monkeypatch):
    x = {"a": torch.randn(3), "b": torch.randn(2)}
    func = transform(lambda d: (d["a"].sin() * d["b"].sum(), torch.ones(2) * 1))
    assert_close(*with_and_without(lambda: func(x), monkeypatch))


def test_jacobian_of_tensordicts(monkeypatch):
    td = TensorDict(a=torch.randn(3, 2), batch_size=[3])
    for transform in (jacrev, jacfwd):
        func = transform(lambda t: t.apply(torch.sin))
        assert_close(*with_and_without(lambda f=func: f(td).to_dict(), monkeypatch))


def test_compile():
    torch.compiler.reset()
    x = torch.randn(4, 3)
    with treevmap.patch():
        func = torch.compile(
            lambda x: torch.vmap(jacrev(torch.sin))(x), backend="aot_eager", fullgraph=True
        )
        assert_close(func(x), x.cos().diag_embed())


def test_ensemble_module(monkeypatch):
    ensemble = EnsembleModule(TensorDictModule(nn.Linear(3, 2), ["x"], ["y"]), 4)
    td = TensorDict(x=torch.randn(5, 3), batch_size=[5])
    got, want = with_and_without(lambda: ensemble(td.clone()), monkeypatch)
    assert got.batch_size == want.batch_size == (4, 5)
    assert_close(got.to_dict(), want.to_dict())


def test_torchrl_sac_loss(monkeypatch):
    policy = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(policy, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=Bounded(-1, 1, (2,)),
        distribution_class=TanhNormal,
    )
    critic = ValueOperator(MLP(5, 1, num_cells=[8]), in_keys=["observation", "action"])
    loss = SACLoss(actor, critic, num_qvalue_nets=3, delay_qvalue=False)
    ended = torch.zeros(6, 1, dtype=torch.bool)
    after = {
        "observation": torch.randn(6, 3),
        "reward": torch.randn(6, 1),
        "done": ended,
        "terminated": ended,
    }
    batch = TensorDict(
        observation=torch.randn(6, 3), action=torch.rand(6, 2), next=after, batch_size=[6]
    )

    def work():
        losses = loss(batch.clone())
        total = losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]
        return losses.to_dict(), torch.autograd.grad(total, list(loss.parameters()))

    assert_close(*with_and_without(work, monkeypatch))


@pytest.mark.parametrize("options", [{}, {"mode": "auto", "chunk_size": 2}])
def test_lazy_parameters(options):
    def work():
        torch.manual_seed(0)
        net = MultiAgentMLP(None, 2, n_agents=3, centralized=False, share_params=False)
        x = torch.randn(5, 3, 4)
        return net(x), net(x), dict(net.named_parameters())

    want = work()
    with treevmap.patch(**options):
        assert_close(work(), want)


def test_options_are_defaults():
    sizes, x = [], torch.randn(7)
    with treevmap.patch(chunk_size=3):
        for own in (None, 4):
            torch.vmap(lambda r: sizes.append(chunk_length(r)) or r, chunk_size=own)(x)
        with treevmap.patch(mode="auto"):
            assert_close(torch.vmap(lambda v: v if v > 0 else -v)(x), x.abs())
    assert sizes == [3, 3, 1, 4, 3]
    with pytest.raises(TypeError, match="reduce cannot be a default"):
        treevmap.patch(reduce="sum")
    with pytest.raises(ValueError, match="mode must be"):
        treevmap.patch(mode="fast")
    assert not is_patched()


def test_a_patched_function_is_measured_once_and_not_kept():
    sizes, x = [], torch.ones(50)
    with treevmap.patch(chunk_size="auto"):
        mapped = torch.vmap(func := lambda r: sizes.append(chunk_length(r)) or r)
        mapped(x), mapped(x)
        reference = weakref.ref(func)
        del mapped, func
        assert sizes == [1, 4, 45, 50] and reference() is None


@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
def test_gae_with_a_recurrent_critic():
    lstm = LSTMModule(3, 4, in_key="observation", out_key="hidden", default_recurrent_mode=True)
    head = TensorDictModule(nn.Linear(4, 1), ["hidden"], ["state_value"])
    critic, ended = TensorDictSequential(lstm, head), torch.zeros(2, 6, 1, dtype=torch.bool)
    started = ended.clone()
    started[:, 0] = True

    def step(**more):
        return {"observation": torch.randn(2, 6, 3), "is_init": started, **more}

    after = step(reward=torch.randn(2, 6, 1), done=ended, terminated=ended)
    batch = TensorDict(step(next=after), [2, 6])

    def advantage(**options):
        return GAE(gamma=0.9, lmbda=0.9, value_network=critic, **options)(batch.clone())[
            "advantage"
        ]

    want = advantage(deactivate_vmap=True)
    with treevmap.patch(mode="auto"):
        assert_close(advantage(), want)


def test_defaults_that_outlive_the_call_and_functions_that_compare_equal():
    @dataclasses.dataclass
    class Scale:
        factor: float = dataclasses.field(compare=False)

        def __call__(self, r):
            return r.sin() * self.factor

    x = torch.randn(4, requires_grad=True)
    with treevmap.patch(checkpoint=True, chunk_size=2):
        total = sum(torch.vmap(Scale(factor))(x).sum() for factor in (1, 2))
    assert_close(torch.autograd.grad(total, x)[0], 3 * x.cos())
