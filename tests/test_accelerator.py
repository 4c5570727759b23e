"""What only an accelerator shows. These run when TEST_DEVICE names one, real or simulated."""

import contextlib
import threading
import warnings

import pytest
import simulated
import torch
from oracle import loop
from support import DEVICE, counted, new_generator, recording
from torch import nn
from torch.testing import assert_close

import treevmap
from treevmap import vmap
from treevmap.compat import devices
from treevmap.pipeline.chunks.meter import free_memory

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="needs TEST_DEVICE")
on_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")
on_simulated = pytest.mark.skipif(DEVICE != "sim", reason="needs the simulated device's controls")
MIB = 1 << 20


# Generators


@pytest.mark.parametrize("own_generator", [False, True])
def test_same_randomness_across_chunks(own_generator, mode):
    generator = new_generator() if own_generator else None
    draw = vmap(
        lambda x: x + torch.rand(3, generator=generator), randomness="same", chunk_size=2, mode=mode
    )
    first, second = draw(torch.zeros(5, 3)), draw(torch.zeros(5, 3))
    assert len(first.unique(dim=0)) == 1 and not first.equal(second)


@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
def test_a_random_branch_keeps_its_probability():
    func = vmap(lambda x: x + 1 if torch.rand(()) < 0.1 else x, randomness="different", mode="auto")
    assert 0.08 < func(torch.zeros(3000)).mean() < 0.12


def test_checkpoint_replays_dropout():
    x = torch.ones(6, 50, requires_grad=True)
    got = vmap(nn.Dropout(), randomness="different", chunk_size=2, checkpoint=True)(x)
    assert_close(torch.autograd.grad(got.sum(), x)[0], got)


@on_simulated
@pytest.mark.parametrize("options", [{"randomness": "same"}, {"checkpoint": True}])
def test_a_device_that_starts_inside_the_function(options, monkeypatch):
    def func(x):
        torch.sim.has_started = True
        return x * torch.rand(3, device="sim").cpu()

    monkeypatch.setattr(torch.sim, "has_started", False)
    with torch.device("cpu"):
        x = torch.ones(6, 3, requires_grad=True)
        got = vmap(func, chunk_size=2, **{"randomness": "different"} | options)(x)
        assert_close(torch.autograd.grad(got.sum(), x)[0], got)
    assert len(got.unique(dim=0)) == (6 if "checkpoint" in options else 1)


@on_simulated
def test_work_on_the_host_does_not_start_the_device(monkeypatch, mode):
    monkeypatch.setattr(torch.sim, "has_started", False)
    with torch.device("cpu"):
        x = torch.ones(6, 3, requires_grad=True)
        options = {"randomness": "same", "chunk_size": "auto", "checkpoint": True, "mode": mode}
        vmap(nn.Dropout(), **options)(x).sum().backward()
    assert not torch.sim.has_started


def test_another_threads_draws_are_left_alone(mode):
    draws = []

    def func(r):
        thread = threading.Thread(target=lambda: draws.append(torch.rand((), device=DEVICE).item()))
        thread.start()
        thread.join()
        return r if mode == "strict" or r > 0 else -r

    vmap(func, mode=mode)(torch.tensor([1.0, -1.0, 2.0, -2.0]))
    draws.append(torch.rand(()).item())
    assert len(set(draws)) == len(draws) > 1


# Scalars on the host


def test_a_mapped_scalar_on_the_host():
    x, scales = torch.randn(40, 3), torch.rand(40, device="cpu")
    with pytest.raises(RuntimeError) as error:
        vmap(lambda r, c: r * c)(x, scales)
    assert "Move it to the device" in error.value.__notes__[0]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = vmap(lambda r, c: r * c, mode="auto")(x, scales)
    assert_close(got, x * scales.to(DEVICE)[:, None])
    assert 0 < sum(event.name == "aten::mul" for event in profile.events()) < 20


def test_a_state_of_numbers_joins_the_device(mode):
    def func(r):
        return treevmap.while_loop(lambda n: r.sum() / 2**n > 1, lambda n: n + 1, 0) * r

    x = torch.tensor([[8.0], [2.0], [1.0]])
    with torch.device("cpu"):
        assert vmap(func, mode=mode)(x).tolist() == [[24], [2], [0]]


def test_a_mask_on_the_host():
    def func(r, mask):
        (r := r.clone())[mask] = 0
        return r

    x, masks = torch.randn(3, 3), torch.eye(3, dtype=torch.bool, device="cpu")
    assert_close(vmap(func)(x, masks), loop(func, x, masks))


# Gradients


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": True}])
def test_attention_under_grad(options):
    if "attn_mask" in options:
        options = {"attn_mask": torch.ones(8, 8, dtype=torch.bool).triu()}
    slope = torch.func.grad(
        lambda q: nn.functional.scaled_dot_product_attention(q, q, q, **options).sin().sum()
    )
    x = torch.randn(3, 1, 2, 8, 16)
    assert_close(vmap(slope)(x), loop(slope, x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("place", ["hook", "backward"])
def test_a_value_that_the_backward_thread_reads(place):
    class Scaled(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x * 1)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, g: g * 2 if (g.abs() < 9).all() else g)

    def loss(x):
        y = Scaled.apply(x) if place == "backward" else x * 1
        if place == "hook":
            y.register_hook(lambda g: g * 2 if (g.abs() < 9).all() else g)
        return y.sin().sum()

    def runs_on(x):
        func = counted(torch.func.grad(loss))
        assert_close(vmap(func, mode="auto")(x), x.cos() * 2)
        return func.calls

    x = torch.randn(8, 3)
    with warnings.catch_warnings(action="ignore"):
        assert runs_on(x) == runs_on(x.cpu()) == (8 if place == "hook" else 1)  # a hook loops


def test_an_infinite_scale_of_a_factored_gradient():
    net, x, scales = nn.Linear(64, 64), torch.randn(3, 64), torch.tensor([1, torch.inf, 2])

    def func(r, c):
        return (treevmap.grad(lambda net: net(r).tanh().sum())(net)["weight"] * c).clamp(-1, 1)

    assert_close(vmap(func, reduce="sum")(x, scales), loop(func, x, scales).sum(0))


# Recurrent layers


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(layer, mode):
    net, x = layer(3, 4, 2), torch.randn(8, 5, 3)
    want = loop(lambda r: net(r)[0], x)
    assert_close(vmap(lambda r: net(r)[0], mode=mode)(x), want, rtol=1e-2, atol=1e-3)


def test_an_ensemble_of_recurrent_layers():
    members, x = [nn.GRU(3, 4) for _ in range(3)], torch.randn(5, 3)
    want = torch.stack([member(x)[0] for member in members])
    for ensemble in (nn.ModuleList(members), treevmap.stack(members)):
        assert_close(vmap(lambda member: member(x)[0])(ensemble), want, rtol=1e-2, atol=1e-3)


def test_recurrent_dropout_is_rewound(mode):
    net, x = nn.LSTM(3, 16, 2, dropout=0.5), torch.ones(4, 5, 3)
    same = vmap(lambda r: net(r)[0], randomness="same", chunk_size=2, mode=mode)(x)
    assert_close(same, same[:1].expand_as(same))
    options = {"randomness": "different", "chunk_size": 2, "checkpoint": True, "mode": mode}
    vmap(lambda r: net(r)[0], **options)(x).sum().backward()  # raises if the second run differs


# Indices


@pytest.mark.parametrize("bad", [3, -4])
@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.filterwarnings("ignore::treevmap.LoopFallbackWarning")
def test_a_bad_index_never_reaches_a_kernel(bad, writes):
    def func(row, index):
        try:
            if writes:
                (row := row.clone())[index] = 9
                return row.sum()
            return row[index]
        except IndexError:
            return row.new_tensor(-1)

    x, indices = torch.randn(4, 3), torch.tensor([0, 2, bad, -3])
    before = simulated.variable("asserts").value if DEVICE == "sim" else None
    assert_close(vmap(func, mode="auto")(x, indices), loop(func, x, indices))
    assert before is None or simulated.variable("asserts").value == before


def test_an_empty_batch_makes_up_no_bad_index(mode):
    table, indices = torch.arange(4.0), torch.ones(0, dtype=torch.long)
    before = simulated.variable("asserts").value if DEVICE == "sim" else None
    assert vmap(lambda j: table.gather(0, j[None] - 1), mode=mode)(indices).shape == (0, 1)
    assert before is None or simulated.variable("asserts").value == before


def test_good_indices_stay_vectorized():
    func, x, indices = counted(lambda r, i: r[i]), torch.randn(4, 3), torch.tensor([0, 2, -1, -3])
    assert_close(vmap(func, mode="auto")(x, indices), x[range(4), indices])
    assert func.calls == 1


# Memory


def test_a_budget_bounds_device_memory():
    x, w = torch.randn(4096, 64), torch.randn(64, 4096)
    want = (x @ w).tanh().sum(1)
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    got = vmap(lambda r: (r @ w).tanh().sum(), chunk_size="24MiB")(x)
    assert 12 * MIB < torch.accelerator.max_memory_allocated() - before < 28 * MIB
    assert_close(got, want, rtol=1e-3, atol=1e-2)


@contextlib.contextmanager
def only_free(amount):
    allowed = torch.accelerator.memory_allocated() + amount
    if DEVICE == "sim":
        with simulated.setting("capacity", allowed):
            yield
        return
    module = torch.get_device_module(DEVICE)
    module.empty_cache()
    allowed = torch.accelerator.memory_reserved() + amount
    module.set_per_process_memory_fraction(allowed / torch.accelerator.get_memory_info()[1])
    try:
        yield
    finally:
        module.set_per_process_memory_fraction(1.0)


def test_auto_fits_the_memory_of_the_device():
    sizes, wide = [], torch.zeros(()).expand(MIB)
    func = recording(sizes, lambda r: (r + wide).amax())  # 4 MiB an example
    with only_free(200 * MIB):
        assert vmap(func, chunk_size="auto")(torch.ones(100)).tolist() == [1] * 100
    assert 15 <= max(sizes) <= 30 and sum(sizes) == 100


@on_simulated
def test_a_memory_fraction_counts(monkeypatch):
    device = torch.device(DEVICE)
    whole = free_memory(device)
    assert whole == torch.accelerator.get_memory_info()[0]
    monkeypatch.setattr(torch.sim, "fraction", 0.25)
    assert free_memory(device) == whole - 0.75 * simulated.variable("capacity").value


def test_a_real_shortage_halves_the_chunk():
    wide = torch.zeros(()).expand(MIB)
    with only_free(100 * MIB):
        got = vmap(lambda r: (r + wide).amax(), chunk_size="100TB")(torch.ones(60))
    assert got.tolist() == [1] * 60


def test_a_shortage_while_stacking_members_halves_the_chunk():
    sizes, x = [], torch.randn(1024)
    members = nn.ModuleList(nn.Linear(1024, 1024, bias=False) for _ in range(37))  # 4 MiB each
    func = recording(sizes, lambda weight: weight @ x)
    with torch.no_grad(), only_free(100 * MIB):
        got = vmap(lambda member: func(member.weight), chunk_size="100TB")(members)
    assert sizes == [1, 4, 16, 16]
    assert_close(got, torch.stack([member(x) for member in members]), rtol=1e-2, atol=1e-2)


def test_data_on_the_host():
    x, out = torch.randn(9, 3, device="cpu"), torch.empty(9, 3, device="cpu")
    assert_close(vmap(lambda r: r.to(DEVICE).sin(), chunk_size=4, out=out)(x), x.sin())


# Dtypes


@on_simulated
def test_a_device_without_float64(monkeypatch):
    monkeypatch.setattr(devices, "_has_double", devices._has_double.__wrapped__)
    net, x = nn.Linear(64, 64), torch.randn(6, 4, 64, requires_grad=True)

    def norm(r):
        return treevmap.grad(lambda net: net(r).tanh().sum())(net)["weight"].norm()

    with simulated.setting("has_double", 0):
        assert devices.widest_float(x.device) == torch.float32
        assert vmap(lambda r: r > 0, reduce="mean")(torch.arange(4)) == 0.75
        vmap(torch.sin, chunk_size=2, checkpoint=True)(x).sum().backward()
        assert_close(x.grad, x.cos())
        assert_close(vmap(norm, chunk_size="auto")(x.detach()), loop(norm, x))


def test_autocast_is_seen_where_torch_overlooks_the_device(monkeypatch):
    monkeypatch.setattr(devices, "_is_any_autocast_enabled", lambda: False)
    is_on = devices.autocast_test(("cpu", DEVICE))
    with torch.autocast(DEVICE):
        assert is_on()
    assert not is_on()


# Waiting for the device


def syncs(run):
    """How often the host waits for the device, once all is warm."""
    run()
    if DEVICE == "sim":
        return simulated.counting("syncs", run)
    if DEVICE != "cuda":
        pytest.skip("this device does not count them")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA operation" in str(each.message) for each in caught)


def test_syncs_are_counted():
    x = torch.ones(3)
    assert syncs(lambda: (x.sum().item(), x.equal(x + 0), x.nonzero())) == 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunk_size": 2},
        {"chunk_size": "auto"},
        {"chunk_size": "1MB", "reduce": "logsumexp"},
        {"chunk_size": 2, "reduce": "max"},
        {"chunk_size": 2, "randomness": "same"},
    ],
    ids=str,
)
def test_plain_maps_never_wait(options, mode):
    net, x = nn.Linear(3, 4), torch.randn(8, 3)
    mapped = vmap(lambda r: net(r).relu().sum(), mode=mode, **options)
    assert syncs(lambda: mapped(x).sum().backward()) == 0


@pytest.mark.parametrize("join", [nn.ModuleList, treevmap.stack])
def test_ensembles_never_wait(join):
    members = [nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)) for _ in range(6)]
    for member in members:
        member[0].bias.requires_grad_(False)
    ensemble, x = join(members), torch.randn(5, 3)
    assert syncs(lambda: vmap(lambda m: m(x), chunk_size=2)(ensemble).sum().backward()) == 0


def test_per_example_gradients_never_wait():
    net, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)), torch.randn(8, 64)

    def clipped(r):
        grads = treevmap.grad(lambda net: net(r).sum())(net)
        norm = torch.stack([g.norm() for g in grads.values()]).norm()
        return {name: g / norm.clamp(min=1) for name, g in grads.items()}

    assert syncs(lambda: vmap(clipped, chunk_size=2, reduce="sum")(x)) == 0


@pytest.mark.parametrize("chunks", [2, 8])
def test_a_checkpoint_waits_once_for_all_chunks(chunks):
    x, mapped = (
        torch.randn(chunks, 3, requires_grad=True),
        vmap(torch.sin, chunk_size=1, checkpoint=True),
    )
    assert syncs(lambda: mapped(x)) == 0
    assert syncs(lambda: mapped(x).sum().backward()) == 1


@pytest.mark.parametrize("rows", [2, 16])
def test_a_loop_over_copies_waits_at_most_once(rows):
    members = nn.ModuleList(nn.Linear(3, 2).requires_grad_(False) for _ in range(rows))
    x = torch.randn(rows, 3, requires_grad=True) * 2
    assert syncs(lambda: vmap(lambda m, r: m(r), mode="loop")(members, x)) <= 1


@on_cuda
def test_cuda_graphs():
    def compiler(body):
        return torch.compile(body, mode="reduce-overhead")

    x = torch.randn(64, 3)
    assert_close(vmap(torch.sin, chunk_size=8, reduce="sum", compile=compiler)(x), x.sin().sum(0))
