"""What `explain` reports, read from its printed table."""

import functools
import re
import threading

import pytest
import torch
from support import host_only, may_loop, may_loop_in_torch

from treevmap import cond, explain, grad, jacfwd, kernel, map_over, scan, vmap
from treevmap.core.events import Call, Cause, Event
from treevmap.core.installs import EXPLAIN
from treevmap.report import Report

COMPILER = functools.partial(torch.compile, backend="eager")
SIGNS = [1.0, -1, -1, 1, 1, -1]


@torch.library.custom_op("explained::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def report_of(mapped, *args):
    with explain() as report:
        mapped(*args)
    assert not EXPLAIN.is_installed
    return str(report)


def figures(text, func, kind):
    """How often, and for how many examples, the first line of `func`'s body did `kind`."""
    line = func.__code__.co_firstlineno + 1
    found = re.search(rf"test_explain.py:{line} +{kind} +([\d,]+) +([\d,]+)", text)
    assert found, text
    return int(found[1].replace(",", "")), int(found[2].replace(",", ""))


def test_a_call_without_trouble():
    title, summary = report_of(vmap(torch.sin, chunk_size=4), torch.ones(10)).splitlines()
    assert title == "vmap(sin)"
    assert re.fullmatch(r"  1 call, 10 examples, 3 chunks, 3 runs, [\d.]+ m?s", summary)


def test_splits():
    def by_python(x):
        return x if x > 0 else -x

    def by_cond(x):
        return cond(x > 0, torch.sin, torch.neg, x)

    x = torch.tensor(SIGNS)
    text = report_of(vmap(by_python, mode="auto"), x)
    assert figures(text, by_python, "split") == (1, 6) and "treevmap.cond" in text
    assert figures(report_of(vmap(by_cond), x), by_cond, "split") == (2, 6)


@may_loop
def test_a_loop_names_its_cause_in_later_chunks_and_calls():
    def func(x):
        return x - x.item()

    mapped, x = vmap(func, mode="auto", chunk_size=50), torch.arange(150.0)
    mapped(x)
    text = report_of(mapped, x)
    assert figures(text, func, "loop") == (3, 150) and "150 runs" in text


@host_only
@may_loop_in_torch
@pytest.mark.parametrize(
    ("op", "word"),
    [
        (double, "explained::double"),
        (lambda x: torch.histogram(x, 2).hist, "aten::histogram"),
        (kernel(torch.sin), "kernel"),
    ],
)
def test_hidden_loops(op, word):
    x = torch.rand(5, 3)
    mapped = vmap(op, seed=0)
    want = mapped(x)
    with explain() as report:
        assert mapped(x).equal(want)
    assert re.search(r"test_explain.py:\d+ +hidden loop +1 +5 ", str(report)) and word in str(
        report
    )


def test_a_call_that_auto_mode_makes_for_each_example():
    def func(x):
        return Old.apply(x)

    class Old(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * x.sum().item())

    text = report_of(vmap(func, mode="auto"), torch.rand(40, 2))
    assert figures(text, func, "hidden loop") == (1, 40)


@pytest.mark.parametrize("product", [lambda w, x: w @ x, lambda w, x: x @ w])
def test_a_dense_gradient(product, small_factors):
    def sorts(x):
        return gradient(x).sort().values.sum()

    def gradient(x):
        return grad(lambda w: product(w, x).sin().sum())(torch.ones(128, 128))

    x = torch.randn(16, 128)
    text = report_of(vmap(sorts), x)
    assert figures(text, sorts, "dense gradient") == (1, 16) and "1 MiB" in text
    assert "dense" not in report_of(vmap(lambda x: gradient(x).norm()), x).partition("\n")[2]


@host_only
@may_loop
def test_what_is_compiled():
    def breaks(x):
        return x + x.item()

    def writes(x):
        return scan(lambda c, _: (c + total.add_(1), None), x, length=3)[0]

    x, total = torch.ones(4), torch.zeros(())
    assert "2 chunks compiled" in report_of(vmap(torch.sin, chunk_size=2, compile=COMPILER), x)
    for func in (breaks, writes):
        text = report_of(vmap(func, compile=COMPILER, mode="auto"), x)
        assert figures(text, func, "not compiled") == (1, 4) and "chunk compiled" not in text


def test_map_over_and_inner_maps():
    def outer(row):
        return vmap(torch.sin)(row)

    text = report_of(map_over, outer, [torch.ones(2 + n % 2) for n in range(6)])
    assert re.search(r"map_over\(outer\).*\n  1 call, 6 examples, 2 chunks, 2 runs", text)
    assert "vmap(sin), inside another map\n  2 calls, 5 examples" in text


def test_a_map_of_a_map_is_not_added_to_it():
    text = report_of(vmap(vmap(torch.sin)), torch.ones(5, 3))
    assert "vmap(sin)\n  1 call, 5 examples" in text and "map\n  1 call, 3 examples" in text
    assert ".py" not in report_of(vmap(jacfwd(torch.sin)), torch.ones(5, 3))


def test_a_line_shows_the_cause_of_its_slowest_event():
    report, call = Report(), Call(None, "vmap(f)", threading.get_ident(), is_inner=False)
    for reason, seconds in [("first", 1), ("slowest", 3), ("last", 2)]:
        report.add(Event("hidden loop", call, [0], Cause("f.py:1", reason), seconds))
    assert str(report).endswith("slowest.")


def test_it_stays_short():
    x = torch.ones(2)
    with explain() as report:
        for _ in range(10_000):
            vmap(lambda v: v)(x)
        for number in range(20):
            vmap(type(f"F{number}", (), {"__call__": lambda self, v: v})())(x)
    assert "10,000 calls, 20,000 examples" in str(report) and len(str(report).splitlines()) < 30


def test_other_threads_and_later_calls_are_left_out():
    mapped, x = vmap(torch.sin), torch.ones(2)
    with explain() as report:
        (thread := threading.Thread(target=mapped, args=(x,))).start()
        thread.join()
    mapped(x)
    assert str(report) == "No mapped function was called."


def test_a_failed_call_counts_and_nested_reports_both_hear():
    with explain() as outer:
        with pytest.raises(RuntimeError), explain() as inner:
            vmap(torch.Tensor.item)(torch.ones(3))
        assert EXPLAIN.is_installed
    assert str(outer) == str(inner) and "1 call, 3 examples" in str(inner)


def test_a_printed_tensor_names_its_examples():
    texts = []
    mapped = vmap(lambda x: texts.append(repr(x)) or x, chunk_size=3)
    report_of(mapped, torch.ones(5))
    mapped(torch.ones(1))
    assert [text.partition("Batched")[0] for text in texts] == [
        "examples 0 to 2: ",
        "examples 3 to 4: ",
        "",
    ]
