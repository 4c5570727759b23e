import collections
import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from oracle import chunk_length, identity
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from treevmap import LoopFallbackWarning, unstack, vmap


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.randn(3))
        self.calls = 0
        self.activation = lambda x: x.tanh()

    def forward(self, x):
        self.total = self.total + x.detach().mean(0)
        self.calls += 1
        return self.activation(x + self.total)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(3, 3), nn.Linear(3, 3)
        self.decode.weight = self.encode.weight

    def forward(self, x):
        assert self.decode.weight is self.encode.weight
        return self.decode(self.encode(x))


def hooked():
    net = nn.Linear(3, 3)
    net.register_forward_hook(lambda module, args, output: output * module.bias)
    return net


NETS = {
    "mlp": lambda: nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU(0.2), nn.Linear(4, 2)),
    "batch norm": lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)),
    "rebound buffer": lambda: nn.Sequential(nn.Linear(3, 3), Counter()),
    "tied": Tied,
    "hooked": hooked,
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(3, 2)),
}


def run(member, x):
    return member(x)


@pytest.mark.parametrize("name", NETS)
def test_outputs_gradients_and_buffers_match_the_loop(name, chunk_size, mode):
    members, x = nn.ModuleList(NETS[name]() for _ in range(3)), torch.randn(6, 3)
    twins = copy.deepcopy(members)
    got = vmap(run, (0, None), chunk_size=chunk_size, mode=mode)(members, x)
    want = torch.stack([twin(x) for twin in twins])
    assert_close(got, want)
    got.sin().sum().backward()
    want.sin().sum().backward()
    assert_close([p.grad for p in members.parameters()], [p.grad for p in twins.parameters()])
    assert_close(members.state_dict(), twins.state_dict())
    calls = [[getattr(m, "calls", 0) for m in nets.modules()] for nets in (members, twins)]
    assert calls[0] == calls[1]


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_statistics_are_written_back_without_autograd(grad_mode):
    members, x = nn.ModuleList(NETS["batch norm"]() for _ in range(3)), torch.randn(6, 3)
    twins = copy.deepcopy(members)
    with grad_mode():
        vmap(run, (0, None), chunk_size=2)(members, x)
        for twin in twins:
            twin(x)
    assert_close(members.state_dict(), twins.state_dict())


def test_only_one_chunk_is_stacked():
    lengths = []

    def func(member):
        lengths.append(chunk_length(member.weight))
        whole = torch._C._functorch.get_unwrapped(member.weight).untyped_storage().nbytes()
        assert whole == lengths[-1] * 4 * 6
        return member.weight.sum()

    vmap(func, chunk_size=2)(nn.ModuleList(nn.Linear(3, 2) for _ in range(5)))
    assert lengths == [2, 2, 1]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.forward = lambda x: x * self.scale


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (
            nn.LeakyReLU(0.1),
            nn.LeakyReLU(0.2),
            r"member\.0\.negative_slope.*0\.1.*0\.2 in member 1",
        ),
        (nn.Dropout(0.0), nn.Dropout(0.0).eval(), r"member\.0\.training"),
        (nn.ReLU(), nn.Tanh(), r"member\.0 differs.*ReLU.*Tanh"),
        (nn.Linear(3, 3), nn.Linear(3, 3, bias=False), r"member\.0\.bias"),
        (nn.Linear(3, 3), hooked(), r"member\.0 differs"),
        (Scaled(), Scaled(), r"member\.0\.forward"),
    ],
)
def test_members_that_differ(first, second, message):
    members, x = nn.ModuleList(map(nn.Sequential, (first, second))), torch.randn(3)
    with pytest.raises(ValueError, match=message):
        vmap(run, (0, None), chunk_size=1)(members, x)
    with pytest.warns(LoopFallbackWarning, match="differs between members"):
        got = vmap(run, (0, None), mode="auto")(members, x)
    assert_close(got, torch.stack([first(x), second(x)]))


@pytest.mark.parametrize("shared", [nn.BatchNorm1d(3), Counter()])
def test_a_write_to_state_that_members_share_is_refused(shared):
    members = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), shared) for _ in range(2))
    before = copy.deepcopy(members.state_dict())
    with pytest.raises(ValueError, match="several members"):
        vmap(run, (0, None))(members, torch.randn(4, 3))
    assert_close(members.state_dict(), before)


def test_shared_list_is_itself_and_members_come_back_as_a_list():
    members = nn.ModuleList(nn.Linear(3, 2) for _ in range(3))
    assert vmap(lambda x, m: (x, m is members), (0, None))(torch.ones(2), members)[1]
    assert unstack(members) == list(members)
    assert_close(vmap(identity, chunk_size=2)(members).state_dict(), members.state_dict())


def test_stacked_state_dict(chunk_size):
    members, x = [NETS["mlp"]() for _ in range(3)], torch.randn(3)
    mapped = vmap(lambda state: functional_call(members[0], state, x), chunk_size=chunk_size)
    assert_close(mapped(stack_module_state(members)), torch.stack([m(x) for m in members]))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3))
        self.state, self.history = {"h": torch.zeros(3), "n": 0}, []

    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.5, 0.5)
        self.state["h"] = (self.state["h"] + x * self.weight).detach()
        self.state["n"] += 1
        self.history.append(self.state["h"])
        return sum(self.history) * self.state["n"] + self.weight


def used_twice():
    counter = Counter()
    return nn.Sequential(counter, counter)


@pytest.mark.parametrize("make", [Remembering, used_twice])
def test_state_carries_over_between_calls(make, chunk_size, mode):
    members, x = nn.ModuleList(make() for _ in range(3)), torch.randn(3)
    twins = copy.deepcopy(members)
    mapped = vmap(lambda a, b: a(x) + b(x), chunk_size=chunk_size, mode=mode)
    for _ in range(2):
        assert_close(mapped(members, members), torch.stack([m(x) + m(x) for m in twins]))
    assert_close(members.state_dict(), twins.state_dict())


def test_registering_a_buffer_inside_is_refused_or_looped():
    def func(member):
        member.register_buffer("last", member.weight.detach() * 2)
        return member.last

    members = nn.ModuleList(nn.Linear(1, 1) for _ in range(2))
    with pytest.raises(ValueError, match="registers a buffer"):
        vmap(func)(members)
    with pytest.warns(LoopFallbackWarning):
        got = vmap(func, mode="auto")(members)
    assert_close(got, torch.stack([member.state_dict()["last"] for member in members]))


def test_nested_state_is_written_back_or_refused():
    def func(member, v):
        member.box.h = member.box.h + v
        member.counter.n += 1
        member.table["h"] = v
        return v

    members, v = nn.ModuleList(nn.Identity() for _ in range(3)), torch.arange(3.0)
    for member in members:
        member.box, member.counter = SimpleNamespace(h=torch.ones(())), SimpleNamespace(n=0)
        member.table, member.queue = collections.OrderedDict(), collections.deque()
    vmap(func)(members, v)
    state = [(m.box.h.item(), m.counter.n, m.table["h"].item()) for m in members]
    assert state == [(1, 1, 0), (2, 1, 1), (3, 1, 2)]
    with pytest.raises(ValueError, match="changes a member's deque"):
        vmap(lambda m, v: m.queue.append(v))(members, v)


def test_members_with_a_hugging_face_config():
    config = {"vocab_size": 9, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    members = [transformers.BertModel(transformers.BertConfig(**config)).eval() for _ in range(2)]
    ids = torch.randint(9, (1, 3))
    got = vmap(lambda m: m(ids).pooler_output)(nn.ModuleList(members))
    assert_close(got, torch.stack([member(ids).pooler_output for member in members]))
