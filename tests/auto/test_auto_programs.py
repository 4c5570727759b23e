"""Generated programs, in auto mode and as a loop."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import loop
from programs import verdict
from support import auto, may_loop, new_generator
from torch.testing import assert_close

STEPS = {
    "write input": lambda s: s["x"].add_(1),
    "write item": lambda s: s["x"].__setitem__(0, s["y"][1]),
    "write fresh": lambda s: s["fresh"].add_(s["x"]),
    "write view": lambda s: s["fresh"][1:].copy_(s["y"][:2] * 1),
    "write shared": lambda s: s["shared"].add_(1),
    "alias": lambda s: s.update(y=s["fresh"]),
    "compute": lambda s: s.update(y=s["y"] + s["x"].flip(0) - s["shared"]),
    "item": lambda s: s.update(y=s["y"] * (int(s["x"][0]) % 2)),
    "mask": lambda s: s.update(y=s["y"] + s["x"][s["x"] > 0].sum()),
}


programs = st.recursive(
    st.lists(st.sampled_from(list(STEPS)), max_size=3),
    lambda body: st.lists(
        st.one_of(
            st.sampled_from(list(STEPS)),
            st.tuples(st.sampled_from(["if", "while"]), st.sampled_from("xy"), body, body),
        ),
        max_size=4,
    ),
    max_leaves=6,
)


def interpret(program, state):
    for step in program:
        if isinstance(step, str):
            STEPS[step](state)
        elif step[0] == "if":
            interpret(step[2] if state[step[1]].sum() > 0 else step[3], state)
        else:
            count = state[step[1]][0].clamp(max=2).clone()
            while count > 0:
                count -= 1
                interpret(step[2], state)


@may_loop
@given(programs, st.integers(0, 99), st.sampled_from([None, 3]))
def test_generated_programs(program, seed, chunk):
    def func(x, shared):
        state = {"x": x, "y": x * 1, "fresh": torch.zeros(3, dtype=x.dtype), "shared": shared}
        interpret(program, state)
        return state["y"] + state["fresh"]

    x = torch.randint(-3, 4, (7, 3), generator=new_generator().manual_seed(seed))
    ours, theirs = [(x.clone(), torch.zeros(3, dtype=x.dtype)) for _ in range(2)]
    got = auto(func, (0, None), chunk_size=chunk)(*ours)
    assert_close((got, ours), (loop(func, *theirs, in_dims=(0, None)), theirs))


def test_generated_programs_with_gradients_and_python_state():
    """`make programs` runs 20,000."""
    found = {seed: verdict(seed) for seed in (*range(400), 3873, 4735, 7508)}
    assert {s: text for s, text in found.items() if text.startswith(("differs", "raises"))} == {}
    assert list(found.values()).count("same") > 280


def test_strict_mode_gives_the_loops_values_or_raises():
    found = {seed: verdict(seed, "strict") for seed in range(300)}
    assert {s: text for s, text in found.items() if text.startswith(("differs", "raises"))} == {}
    assert list(found.values()).count("same") > 70
