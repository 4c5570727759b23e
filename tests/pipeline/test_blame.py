"""An exception's note names the failing example."""

import collections
import cProfile
import functools
import heapq
import io
import itertools
import operator
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import IS_OLD_TORCH, host_only, may_loop
from tensordict import TensorDict
from torch import nn
from torch.distributions import Normal
from torch.linalg import LinAlgError, cholesky

from treevmap import cond, grad, jacfwd, kernel, map_over, scan, vmap, while_loop
from treevmap.pipeline.execute import blame

COMPILER = functools.partial(torch.compile, backend="aot_eager")


def matrices(count, *bad):
    signs = [-1.0 if number in bad else 1.0 for number in range(count)]
    return torch.tensor(signs)[:, None, None] * torch.eye(2)


def notes_of(mapped, *args, kind=LinAlgError):
    with pytest.raises(kind) as raised:
        mapped(*args)
    return getattr(raised.value, "__notes__", [])


def naming(number):
    return [f"treevmap: raised for example {number}."]


def refuse(m):
    raise LinAlgError("negative")


def with_locals(m):
    parts, filled = [], m.clone()
    filled[0, 1] = 0
    parts.append(cholesky(filled))
    return parts[0]


def look_alikes(m):
    m = m.clone()
    m[0, 1] = 0
    seen = set()
    seen.add(next(nn.Identity().modules()))
    return cholesky(torch.add(m, 0).add(0))


def reworded(m):
    try:
        return cholesky(m)
    except RuntimeError as error:
        raise LinAlgError("no covariance") from error


PROGRAMS = {
    "plain": cholesky,
    "locals": with_locals,
    "look-alikes of side effects": look_alikes,
    "branch": lambda m: cond(m[0, 0] < 5, cholesky, torch.neg, m),
    "raise in a branch": lambda m: cond(m[0, 0] < 0, refuse, torch.neg, m),
    "scan": lambda m: scan(lambda c, _: (cholesky(c), None), m, length=3)[0],
    "while": lambda m: while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, cholesky(s[1])), (0, m)),
    "grad": grad(lambda m: cholesky(m).sum()),
    "jacfwd": jacfwd(cholesky),
}


@may_loop
@settings(max_examples=120)
@given(
    st.sampled_from(sorted(PROGRAMS)),
    st.sets(st.integers(0, 12), min_size=1, max_size=3),
    st.sampled_from(["strict", "auto", "loop"]),
    st.sampled_from([None, 1, 3, 8, "auto"]),
    st.sampled_from([{}, {"reduce": "max"}, {"checkpoint": True}, {"seed": 1}]),
)
def test_the_note_names_an_example_that_fails(name, bad, mode, chunk_size, options):
    mapped = vmap(PROGRAMS[name], mode=mode, chunk_size=chunk_size, **options)
    assert notes_of(mapped, matrices(13, *bad)) in map(naming, bad)


def test_a_later_call_and_another_dim():
    mapped = vmap(cholesky, in_dims=2)
    mapped(matrices(9).movedim(0, 2))
    assert notes_of(mapped, matrices(9, 6).movedim(0, 2)) == naming(6)


def test_a_member_of_an_ensemble():
    members = nn.ModuleList(nn.Embedding(3, 1) for _ in range(5))
    mapped = vmap(lambda member, i: member(i))
    assert notes_of(mapped, members, torch.tensor([0, 1, 2, 7, 0]), kind=Exception) == naming(3)


@host_only
@may_loop
@pytest.mark.parametrize("name", ["plain", "scan", "branch"])
@pytest.mark.parametrize("mode", ["strict", "auto"])
def test_compiled_code(name, mode):
    if IS_OLD_TORCH and (name, mode) == ("plain", "strict"):
        pytest.skip("this torch drops the check of a factorization from compiled code")
    mapped = vmap(PROGRAMS[name], chunk_size=5, mode=mode, compile=COMPILER)
    assert notes_of(mapped, matrices(10, 7)) == naming(7)


@may_loop
def test_nested_maps_name_both(mode):
    batch = torch.stack([matrices(4), matrices(4, 3), matrices(4, 0)])
    inner = "treevmap: an inner map raised for its example 3."
    assert notes_of(vmap(vmap(cholesky), mode=mode), batch) == [inner, *naming(1)]


def test_the_example_is_that_of_the_error_shown():
    def func(m, i):
        return cholesky(m)[i]

    assert notes_of(vmap(func), matrices(6, 4), torch.tensor([0, 9, 0, 0, 0, 0])) == naming(4)


def test_a_raise_in_a_kernel():
    def check(m):
        if m[0, 0] < 0:
            raise LinAlgError
        return m + 1

    assert notes_of(vmap(kernel(check)), matrices(6, 4)) == naming(4)


def test_a_raise_for_the_first_example():
    def func(m):
        if m[0, 0] < 0:
            raise LinAlgError
        return m

    assert notes_of(vmap(func, mode="loop"), matrices(3, 0)) == naming(0)


EFFECTS = ["append", "nonlocal", "item", "attribute", "next", "print", "tensor", "input", "draw"]


@pytest.mark.parametrize("effect", EFFECTS)
def test_side_effects_are_not_repeated(effect, capsys):
    log, count, tally, steps = [], 0, collections.Counter(), itertools.count()
    total, holder = torch.zeros(()), nn.Identity()

    def assign():
        nonlocal count
        count += 1

    def set_item():
        tally["runs"] += 1

    def set_attribute():
        holder.runs = getattr(holder, "runs", 0) + 1

    act = {
        "append": lambda m: log.append(1),
        "nonlocal": lambda m: assign(),
        "item": lambda m: set_item(),
        "attribute": lambda m: set_attribute(),
        "next": lambda m: next(steps),
        "print": lambda m: print("x", end=""),
        "tensor": lambda m: total.add_(1),
        "input": lambda m: m.mul_(2),
        "draw": lambda m: torch.rand(()),
    }[effect]
    batch, state = matrices(8, 6), torch.get_rng_state()
    mapped = vmap(lambda m: (act(m), cholesky(m))[1], chunk_size=4, randomness="different")
    (note,) = notes_of(mapped, batch)
    assert "examples 4 to 7" in note and 'mode="loop"' in note
    seen = len(log) + count + tally["runs"] + getattr(holder, "runs", 0) + next(steps) + total
    assert seen + len(capsys.readouterr().out) == (0 if effect in ("input", "draw") else 2)
    assert batch.equal(matrices(8, 6) * (2 if effect == "input" else 1))
    reached = torch.get_rng_state()
    torch.set_rng_state(state)
    torch.rand(8 if effect == "draw" else 0)
    assert torch.get_rng_state().equal(reached)


@pytest.mark.parametrize("effect", ["alias", "loop", "bound", "set", "deque", "part", "kept"])
def test_indirect_side_effects_are_not_repeated(effect):
    log, seen, queue, kept = [], set(), collections.deque(), {"runs": 0}
    logs, push = {"main": log}, log.append

    def by_alias(example):
        main = logs["main"]
        main.append(1)

    def in_a_loop(example):
        for each in logs.values():
            each.append(1)

    def keep(example):
        kept.update(runs=kept["runs"] + 1, last=example["m"])

    act = {
        "alias": by_alias,
        "loop": in_a_loop,
        "bound": lambda example: push(1),
        "set": lambda example: seen.add(len(seen)),
        "deque": lambda example: queue.appendleft(1),
        "part": lambda example: logs["main"].append(1),
        "kept": keep,
    }[effect]
    (note,) = notes_of(vmap(lambda e: (act(e), cholesky(e["m"]))[1]), {"m": matrices(8, 6)})
    assert "examples 0 to 7" in note
    assert len(log) + len(seen) + len(queue) + kept["runs"] == 1


class Meter:
    count = 0

    def bump(self, *unused):
        self.count += 1

    __exit__ = bump

    def __enter__(self):
        pass


def test_no_way_of_reaching_an_earlier_object_repeats_an_effect():
    """Crosses ways to change an object with ways to get hold of it."""
    effects = {
        "o.count += 1": (Meter, lambda o: o.count),
        "o.bump()": (Meter, lambda o: o.count),
        "setattr(o, 'count', o.count + 1)": (Meter, lambda o: o.count),
        "o += [1]": (list, len),
        "o[:0] = [1]": (list, len),
        "list.append(o, 1)": (list, len),
        "heapq.heappush(o, 1)": (list, len),
        "operator.iadd(o, [1])": (list, len),
        "o |= {len(o)}": (set, len),
        "o[len(o)] = 1": (dict, len),
        "o()": (lambda: itertools.count().__next__, lambda o: o()),
        "for _ in o: break": (itertools.count, next),
        "o.write('x')": (io.StringIO, lambda o: o.tell()),
        "np.add(o, 1, out=o)": (lambda: np.zeros(1), lambda o: o[0]),
        "o.random()": (lambda: np.random.default_rng(0), draws_taken),
        "o.add_(1)": (lambda: torch.zeros(()), int),
    }
    ways = ["o = held", "o = get()", "o = box.held", "o = table['a'][0]", "*_, o = table['a']"]
    for (effect, (make, count)), way in itertools.product(effects.items(), ways):
        held = make()
        scope = {"held": held, "box": SimpleNamespace(held=held), "table": {"a": (held,)}}
        scope |= {"heapq": heapq, "operator": operator, "np": np, "cholesky": cholesky}
        source = f"get = lambda: held\ndef func(m):\n {way}\n {effect}\n return cholesky(m)"
        exec(source, scope)
        (note,) = notes_of(vmap(scope["func"]), matrices(8, 6))
        assert "examples 0 to 7" in note and count(held) == 1, source


def draws_taken(generator):
    return np.random.default_rng(0).random(99).tolist().index(generator.random())


def test_cleanup_code_is_not_repeated():
    meter = Meter()

    def in_with(m):
        with meter, meter:
            return cholesky(m)

    def in_finally(m):
        try:
            return reworded(m)
        finally:
            meter.bump()

    for func, count in [(in_with, 2), (in_finally, 3)]:
        (note,) = notes_of(vmap(func), matrices(8, 6))
        assert "examples 0 to 7" in note and meter.count == count


def test_a_model_of_the_user_is_searched():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layers = nn.Embedding(3, 2), nn.Sequential(nn.Linear(2, 2), nn.ReLU())

        def forward(self, example):
            with torch.no_grad():
                hidden = self.layers(example["x"])
            return hidden + self.table(example["i"])

    batch = TensorDict(x=torch.ones(5, 2), i=torch.tensor([0, 1, 2, 7, 0]), batch_size=[5])
    assert notes_of(vmap(Model()), batch, kind=IndexError) == naming(3)


@pytest.mark.parametrize("before, after", [(0, 500), (100, 0)])
def test_the_search_is_bounded(before, after, monkeypatch):
    def func(m):
        for _ in range(before):
            m = m.neg().neg()
        m = cholesky(m)
        for _ in range(after):
            m = m.neg()
        return m

    monkeypatch.setattr(blame, "_MOST_OPS", 700)
    batch = matrices(256, 70)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        (note,) = notes_of(vmap(func), batch)
    # A negation is listed for vmap, for the watcher, and for the kernel.
    assert sum(event.name == "aten::neg" for event in profile.events()) < 3 * (2 * before + 700)
    assert "examples 0 to 127." in note if before else [note] == naming(70)


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("chunk_size", [None, 1, 2])
@pytest.mark.parametrize("place", ["parameter", "sample"])
def test_a_nan_in_a_distribution(mode, place, chunk_size, shape):
    def func(x):
        log.append(1)
        loc, sample = (x, torch.zeros(())) if place == "parameter" else (0.0, x)
        return Normal(loc, 1.0, validate_args=True).log_prob(sample)

    log, batch = [], torch.ones(5, *shape)
    batch[3] = torch.nan
    mapped = vmap(func, mode=mode, chunk_size=chunk_size)
    assert notes_of(mapped, batch, kind=ValueError) == naming(3)


def test_a_nan_in_a_distribution_of_an_inner_map():
    batch = torch.ones(3, 4)
    batch[1, 2] = torch.nan
    mapped = vmap(vmap(lambda x: Normal(x, 1.0, validate_args=True).mean))
    inner = "treevmap: an inner map raised for its example 2."
    assert notes_of(mapped, batch, kind=ValueError) == [inner, *naming(1)]


def test_a_seeded_draw_is_repeated():
    scores = vmap(lambda: torch.rand(()), batch_size=20, seed=5)()
    least = scores.sort().values[:2].mean()
    mapped = vmap(lambda m: cholesky(m * (torch.rand(()) - least)), seed=5)
    assert notes_of(mapped, matrices(20)) == naming(int(scores.argmin()))


def test_a_profiler_keeps_running():
    with cProfile.Profile() as profile:
        (note,) = notes_of(vmap(cholesky), matrices(4, 2))
        naming(0)
    assert "example" in note
    assert any(getattr(entry.code, "co_name", "") == "naming" for entry in profile.getstats())


def test_map_over_names_the_example_despite_side_effects():
    log, rows = [], [*matrices(6, 4)]
    assert notes_of(map_over, lambda m: (log.append(1), cholesky(m)), rows) == naming(4)
