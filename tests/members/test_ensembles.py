import collections
import copy
import functools
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import chunk_length, counted, host_only, identity, may_loop, needs_torchscript
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import treevmap
from treevmap import LoopFallbackWarning, grad, stack, unstack, vmap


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


def test_a_change_to_a_member_between_calls_is_noticed():
    members, x = nn.ModuleList(NETS["mlp"]() for _ in range(3)), torch.randn(3)
    mapped = vmap(run, (0, None))
    mapped(members, x)
    members[1][0].weight = nn.Parameter(torch.randn(4, 3))
    members[2][2] = nn.Linear(4, 2)
    assert_close(mapped(members, x), torch.stack([member(x) for member in members]))
    members[2][1].negative_slope = 0.5
    with pytest.raises(ValueError, match="negative_slope"):
        mapped(members, x)


class Adapted(nn.Module):
    def __init__(self, base, in_place=False):
        super().__init__()
        self.base, self.extra, self.in_place = base, nn.Linear(3, 3), in_place

    def forward(self, x):
        y = self.base(x)
        return y.add_(self.extra(x)) if self.in_place else y + self.extra(x)


@pytest.mark.parametrize("gather", [nn.ModuleList, stack])
def test_a_backbone_that_members_share_runs_once_and_trains(gather, chunk_size, mode):
    base, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3).eval()), torch.randn(5, 3)
    members = [Adapted(base) for _ in range(4)]

    def func(member):
        assert member.base[0].weight is base[0].weight
        return member(x)

    got = vmap(func, chunk_size=chunk_size, mode=mode)(gather(members))
    want = torch.stack([member(x) for member in members])
    assert_close(*[(y, torch.autograd.grad(y.sin().sum(), base[0].weight)) for y in (got, want)])


def test_a_member_may_add_in_place_to_what_a_shared_backbone_gives(mode):
    base, x = nn.Linear(3, 3), torch.randn(5, 3)
    members = nn.ModuleList(Adapted(base, in_place=True) for _ in range(4))
    mapped = vmap(run, (0, None), mode=mode)
    for _ in range(2):
        assert_close(mapped(members, x), torch.stack([member(x) for member in members]))


@pytest.mark.parametrize("gather", [nn.ModuleList, stack])
@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(3), Counter])
def test_auto_mode_loops_over_writes_to_a_shared_part(gather, make):
    base, x = make(), torch.randn(5, 3)
    members = nn.ModuleList(Adapted(base) for _ in range(3))
    twins = copy.deepcopy(members)
    with pytest.warns(LoopFallbackWarning):
        got = vmap(run, (0, None), mode="auto")(gather(members), x)
    assert_close(got, torch.stack([twin(x) for twin in twins]))
    assert_close(base.state_dict(), twins[0].base.state_dict())


@pytest.mark.parametrize("gather", [nn.ModuleList, stack])
def test_an_rnn_with_a_stale_cache(gather, mode):
    nets, x = [nn.LSTM(3, 4) for _ in range(3)], torch.randn(5, 3)
    state = stack_module_state(nets)[0]
    vmap(lambda p: functional_call(nets[0], p, x)[0], mode="auto")(state)
    got = vmap(lambda net: net(x)[0], mode=mode)(gather(nets))
    assert_close(got, torch.stack([net(x)[0] for net in nets]))


@pytest.mark.parametrize("make", [*NETS.values(), Remembering, used_twice])
def test_a_stack_trains_like_its_members(make, chunk_size, mode):
    members, x = nn.ModuleList(make() for _ in range(3)), torch.randn(3, 3)
    x = x[0] if make is Remembering else x
    ensemble, mapped = stack(members), vmap(run, (0, None), chunk_size=chunk_size, mode=mode)
    runs = {ensemble: lambda: mapped(ensemble, x), members: lambda: [m(x) for m in members]}
    for owner, outputs in runs.items():
        optimizer = torch.optim.SGD([*owner.parameters(), nn.Parameter()], 0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            loss = sum(y.sin().sum() for y in outputs())
            if loss.requires_grad:
                loss.backward()
            optimizer.step()
    for ours, theirs in zip(unstack(ensemble), members, strict=True):
        assert type(ours).__name__ == type(theirs).__name__
        assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-4)
        assert_close(ours.eval()(x), theirs.eval()(x), atol=1e-4, rtol=1e-4)
        assert getattr(ours, "state", {}).get("n") == getattr(theirs, "state", {}).get("n")


def test_a_stack_follows_train_eval_and_to():
    members = [nn.Sequential(nn.Dropout(), nn.GRU(3, 2)) for _ in range(2)]
    parent, x = nn.ModuleDict({"nets": stack(members)}), torch.randn(4, 3).double()
    mapped = vmap(lambda member: member(x)[0])
    parent.double().eval()
    assert_close(mapped(parent.nets), torch.stack([m.double().eval()(x)[0] for m in members]))
    parent.train()
    with pytest.raises(RuntimeError, match="randomness"):
        mapped(parent.nets)


def test_a_stack_is_saved_loaded_copied_and_pickled():
    def make():
        base = nn.Linear(3, 3)
        return stack([nn.Sequential(Adapted(base), nn.BatchNorm1d(3)) for _ in range(4)]).eval()

    ensemble, loaded, x = make(), make(), torch.randn(5, 3)
    state = ensemble.state_dict()
    assert state.keys() == unstack(ensemble)[0].state_dict().keys()
    assert (state["0.base.bias"].shape, state["0.extra.bias"].shape) == ((3,), (4, 3))
    loaded.load_state_dict(state)
    for other in (loaded, copy.deepcopy(ensemble), pickle.loads(pickle.dumps(ensemble))):
        assert_close(vmap(run, (0, None))(other, x), vmap(run, (0, None))(ensemble, x))
        first, *_, last = unstack(other)
        assert first[0].base is last[0].base and first[0].extra is not last[0].extra


def test_gradients_of_a_stack_inside_and_outside_the_map():
    members, x = [NETS["mlp"]() for _ in range(3)], torch.randn(3)
    want = stack([grad(lambda member: member(x).sum())(member) for member in members])
    assert_close(vmap(grad(lambda member: member(x).sum()))(stack(members)), want)
    assert_close(grad(lambda e: vmap(run, (0, None))(e, x).sum())(stack(members)), want)


def test_a_stack_under_a_compiler_and_checkpoint():
    base, x = nn.Linear(3, 3), torch.randn(5, 3)
    members = [Adapted(base) for _ in range(4)]
    ensemble, compiler = stack(members), functools.partial(torch.compile, backend="aot_eager")
    for mapped in (
        vmap(run, (0, None), chunk_size=2, compile=compiler),
        vmap(run, (0, None), chunk_size=3, checkpoint=True),
        compiler(vmap(run, (0, None))),
    ):
        assert_close(got := mapped(ensemble, x), torch.stack([m(x) for m in members]))
        assert_close(
            torch.autograd.grad(got.sum(), ensemble.extra.bias)[0], torch.full((4, 3), 5.0)
        )


def test_what_cannot_be_stacked():
    a, b, c = (nn.Sequential(nn.Linear(3, 3)) for _ in range(3))
    with pytest.raises(ValueError, match=r"stack: member\.0\.\w+ differs between members"):
        stack([a, nn.Sequential(nn.Linear(3, 2))])
    with pytest.raises(ValueError, match=r"member\.0\.weight is shared by some"):
        stack([a, b, a])
    with pytest.raises(ValueError, match="one object"):
        stack([a, a])
    with pytest.raises(ValueError, match="frozen in some"):
        stack([a, c.requires_grad_(False)])
    with pytest.raises(TypeError, match="Map over its members"):
        stack([a, b])(torch.ones(3))

    def note(member, n):
        member.note = n.item()
        return n

    with pytest.raises(RuntimeError, match=r"member\.note cannot stay stacked"):
        vmap(note, mode="loop")(stack([a, b]), torch.arange(2))


def test_a_member_may_be_a_shared_argument_too(mode, chunk_size):
    members, x = nn.ModuleList(nn.BatchNorm1d(2) for _ in range(3)), torch.randn(4, 2)
    twins = copy.deepcopy(members)
    mapped = vmap(lambda m, first: m(x) * first.weight, (0, None), mode=mode, chunk_size=chunk_size)
    assert_close(mapped(members, members[0]), torch.stack([m(x) * twins[0].weight for m in twins]))
    assert_close(members.state_dict(), twins.state_dict())


def test_reading_what_was_written_to_such_a_member_is_refused():
    members, x = nn.ModuleList(nn.BatchNorm1d(2) for _ in range(3)), torch.randn(4, 2)
    with pytest.raises(ValueError, match=r"running_mean.*shares memory"):
        vmap(lambda m, first: m(x) + first.running_mean, (0, None))(members, members[0])
    assert members[0].num_batches_tracked == 0


def test_an_error_of_the_user_is_not_retried():
    @counted
    def fail(member):
        raise RuntimeError("bad input in my vmap step")

    common = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="bad input"):
        vmap(fail)(nn.ModuleList(nn.Sequential(common, nn.Linear(2, 2)) for _ in range(3)))
    assert fail.calls == 1


def normed(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), activation(), nn.Linear(5, 2))


def torchrl_mlp():
    from torchrl.modules import MLP

    return MLP(3, 2, num_cells=[4, 4])


@may_loop
@needs_torchscript
@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("kind", [treevmap.stack, nn.ModuleList])
@pytest.mark.parametrize(
    "make",
    [
        torchrl_mlp,
        lambda: torch.jit.script(normed()),
        lambda: torch.jit.trace(normed().eval(), torch.ones(4, 3)),
        lambda: nn.Sequential(torch.jit.script(normed()), nn.Linear(2, 2)),
    ],
)
def test_members_of_other_libraries(make, kind, mode):
    members, twins = ([(torch.manual_seed(i), make())[1] for i in range(3)] for _ in range(2))
    ensemble, x = kind(members), torch.randn(4, 3)
    weights = [*ensemble.parameters()]
    got, want = vmap(lambda m: m(x), mode=mode)(ensemble), torch.stack([m(x) for m in twins])
    assert_close(got, want)
    (got.square().sum() + want.square().sum()).backward()
    first = next(ensemble.parameters())
    assert first is weights[0]
    assert_close(
        first.grad if kind is nn.ModuleList else first.grad[0], next(twins[0].parameters()).grad
    )
    assert_close(treevmap.unstack(ensemble)[1].state_dict(), twins[1].state_dict())


@needs_torchscript
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_scripts_with_other_code_are_refused():
    with pytest.raises(ValueError, match=r"member\.2 differs"):
        treevmap.stack([torch.jit.script(normed()), torch.jit.script(normed(nn.ReLU))])


def test_members_whose_iterators_differ_are_refused():
    members = [nn.Linear(2, 2), nn.Linear(2, 2)]
    members[0].rest, members[1].rest = iter([1]), iter([2])
    with pytest.raises(ValueError, match=r"member\.rest differs"):
        treevmap.stack(members)


@host_only
@pytest.mark.parametrize("way", ["torch.save", "pickle", "state_dict"])
@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_an_ensemble_that_an_earlier_release_saved(release, way):
    folder = Path(__file__).parent / "saved" / release  # see make.py there
    if way == "torch.save":
        ensemble = torch.load(folder / "whole.pt", weights_only=False)
    elif way == "pickle":
        ensemble = pickle.loads((folder / "whole.pickle").read_bytes())
    else:
        backbone = nn.Linear(3, 3)
        members = [nn.Sequential(backbone, nn.BatchNorm1d(3), nn.Linear(3, 2)) for _ in range(4)]
        ensemble = stack(members).eval()
        ensemble.load_state_dict(torch.load(folder / "state_dict.pt"))
    x, want = torch.load(folder / "by_loop.pt")
    assert_close(vmap(run, (0, None))(ensemble, x), want)
    first, *_, last = unstack(ensemble)
    assert_close(last(x), want[-1])
    assert first[0] is last[0] and first[2] is not last[2]
