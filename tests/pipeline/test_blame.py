"""An exception's note names the failing example."""

import collections
import cProfile
import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import IS_OLD_TORCH, host_only, may_loop
from tensordict import TensorDict, tensorclass
from torch import nn
from torch.linalg import LinAlgError, cholesky

from treevmap import cond, grad, jacfwd, kernel, map_over, scan, vmap, while_loop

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
    "reworded": reworded,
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
def test_the_note_names_the_first_example_that_fails(name, bad, mode, chunk_size, options):
    mapped = vmap(PROGRAMS[name], mode=mode, chunk_size=chunk_size, **options)
    assert notes_of(mapped, matrices(13, *bad)) == naming(min(bad))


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


@tensorclass
class Covariance:
    m: torch.Tensor


def test_changing_the_examples_own_container_is_no_side_effect():
    def by_key(example):
        example["m"] = example["m"] * 2
        example.update({"root": cholesky(example["m"])})

    def by_field(example):
        example.m = cholesky(example.m)

    m = matrices(8, 6)
    assert notes_of(vmap(by_key), {"m": m}) == naming(6)
    assert notes_of(vmap(by_key), TensorDict(m=m, batch_size=[8])) == naming(6)
    assert notes_of(vmap(by_field), Covariance(m, batch_size=[8])) == naming(6)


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
