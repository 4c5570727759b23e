import random

import pytest
import torch
import tqdm.auto
from support import identity
from tensordict import TensorDict
from torch.testing import assert_close

from treevmap import LoopDifferenceWarning, topk, vmap


def test_writes_into_the_callers_tensors(chunk_size, mode):
    x, w = torch.randn(5, 3), torch.randn(2)
    out = {"total": torch.empty(3), "rows": torch.empty(5, 3).T, "w": [torch.empty(2)], "unit": "m"}
    mapped = vmap(
        lambda r: {"rows": r * 2, "total": r, "w": [w], "unit": "m"},
        out_dims={"w": None, ...: -1},
        reduce={"total": "sum", ...: None},
        out=out,
        chunk_size=chunk_size,
        mode=mode,
    )
    assert mapped(x) is out
    assert_close((out["rows"], out["total"], out["w"]), (x.T * 2, x.sum(0), [w]))


def test_memmap_to_memmap(tmp_path):
    source = TensorDict(a=torch.randn(7, 3), batch_size=[7]).memmap(tmp_path / "in")
    target = source.memmap_like(tmp_path / "out")
    assert vmap(lambda t: t * 2, chunk_size=3, out=target)(source) is target
    assert_close(TensorDict.load_memmap(tmp_path / "out")["a"], source["a"] * 2)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (torch.zeros(4, 2), r"out\['b'\] has shape \[4, 2\]"),
        (torch.zeros(5, 3), r"has shape \[5, 3\]"),
        (torch.zeros(4, 3).double(), "dtype torch.float64"),
        (torch.zeros(3).expand(4, 3), "share memory"),
        (torch.zeros(6).as_strided((4, 3), (1, 1)), "share memory"),
        (None, r"out\['b'\] holds None"),
        ([torch.zeros(4, 3)], "structure"),
        ("a", r"overlaps out\['a'\]"),
    ],
)
def test_a_bad_target_is_refused_before_any_write(second, message, chunk_size):
    first = torch.zeros(4, 3)
    out = {"a": first, "b": first if isinstance(second, str) else second}
    with pytest.raises(ValueError, match=message):
        vmap(lambda r: {"a": r, "b": r}, out=out, chunk_size=chunk_size)(torch.ones(4, 3))
    assert not first.any()


def test_stride_zero_on_a_dim_of_size_one_and_columns_of_one_table():
    out = torch.zeros(4).as_strided((4, 1), (1, 0))
    assert vmap(identity, out=out, chunk_size=3)(torch.ones(4, 1)).sum() == 4
    table = torch.zeros(3, 2)
    vmap(lambda r: (r, -r), out=(table[:, 0], table[:, 1]), chunk_size=2)(torch.arange(3.0))
    assert table.tolist() == [[0, 0], [1, -1], [2, -2]]


def test_target_that_is_an_input(chunk_size):
    a, b = torch.arange(5.0), -torch.arange(5.0)
    vmap(lambda a, b: (b, a), out=(a, b), chunk_size=chunk_size)(a, b)
    assert_close((b, a), (torch.arange(5.0), -torch.arange(5.0)))
    with pytest.raises(ValueError, match="overlaps an input"):
        vmap(identity, out=a[1:], chunk_size=chunk_size)(a[:-1])
    with pytest.raises(ValueError, match="overlaps an input"):
        vmap(lambda r, w: w.sum(), (0, None), out=a, chunk_size=chunk_size)(b, a)


def test_gradients_are_refused():
    with pytest.raises(RuntimeError, match="output requires grad"):
        vmap(torch.sin, out=torch.zeros(2))(torch.ones(2, requires_grad=True))


@pytest.fixture
def bars(monkeypatch):
    made = []

    class Recorded(tqdm.auto.tqdm):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            made.append(self)

    monkeypatch.setattr(tqdm.auto, "tqdm", Recorded)
    return made


@pytest.mark.parametrize("chunk", [None, 3, "auto"])
def test_progress_counts_examples(bars, capsys, chunk, mode):
    vmap(identity, chunk_size=chunk, mode=mode)(torch.ones(7))
    assert not bars
    vmap(identity, chunk_size=chunk, mode=mode, progress="rollouts")(torch.ones(7))
    assert "rollouts: 100%" in capsys.readouterr().err and bars[0].n == 7


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_progress_is_closed_on_error(bars, kind):
    def func(x):
        if bars[0].n:
            raise kind
        return x

    with pytest.raises(kind):
        vmap(func, chunk_size=2, progress=True)(torch.ones(7))
    assert bars[0].n == 2 and bars[0].disable


def test_a_number_in_out_is_left_with_a_warning(chunk_size, mode):
    out, options = {"n": 1, "x": torch.zeros(())}, {"chunk_size": chunk_size, "mode": mode}
    with pytest.warns(LoopDifferenceWarning, match=r"out\['n'\] holds a Python number"):
        vmap(lambda r: {"n": 1, "x": r}, reduce="sum", out=out, **options)(torch.ones(5))
    assert out == {"n": 1, "x": 5}
    with pytest.raises(ValueError, match="a tensor for each number"):
        vmap(lambda r: {"n": 2, "x": r}, reduce="sum", out=out, **options)(torch.ones(5))


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("mode", ["strict", "loop"])  # auto mode would loop over the shuffling
def test_random_outputs_reach_their_keys(seed, mode):
    rng, x, w = random.Random(seed), torch.randn(5, 2), torch.randn(3)
    # What an example returns, its out_dims, its reduce, and what a loop gives.
    kinds = [
        (lambda r: r * 2, 0, None, x * 2),
        (lambda r: r, 1, None, x.T),
        (lambda r: r, 0, "sum", x.sum(0)),
        (lambda r: r, 0, topk(2), tuple(x.topk(2, 0))),
        (lambda r: 3, 0, "sum", torch.tensor(15)),
        (lambda r: [w, "m"], None, None, [w, "m"]),
        (lambda r: None, 0, None, None),
    ]

    def draw(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice(kinds)
        return {key: draw(depth - 1) for key in "abc"}

    def shuffled(tree, pick):
        if type(tree) is tuple:
            return pick(tree)
        return {key: shuffled(tree[key], pick) for key in rng.sample([*tree], 3)}

    def emptied(value):
        if type(value) in (tuple, list):
            parts = [*map(emptied, value)]
            return parts if type(value) is list else torch.return_types.topk(parts)
        return torch.zeros(value.shape, dtype=value.dtype) if torch.is_tensor(value) else value

    tree = {key: draw(2) for key in "abc"}
    out = shuffled(tree, lambda kind: emptied(kind[3]))
    vmap(
        lambda r: shuffled(tree, lambda kind: kind[0](r)),
        out_dims=shuffled(tree, lambda kind: kind[1]),
        reduce=shuffled(tree, lambda kind: kind[2]),
        out=out,
        chunk_size=rng.choice([None, 2, 3]),
        mode=mode,
    )(x)

    def check(got, want):
        if type(want) is dict:
            for key in want:
                check(got[key], want[key])
        elif type(got) is list:
            assert got[0].equal(w) and got[1] == "m"
        else:
            assert_close(got, want[3])

    check(out, tree)
