"""The table of all that treevmap installs in torch, and the frame of a call."""

import contextlib
import itertools
import re
import subprocess
import sys
from inspect import getattr_static
from pathlib import Path

import pytest
import torch
from support import host_only, may_loop
from torch import nn
from torch.testing import assert_close

import treevmap
from treevmap import vmap
from treevmap.core import installs

pytestmark = host_only
ONES = torch.ones(2, 2, device="cpu")
ROWS = {name: row for name, row in vars(installs).items() if type(row) is installs.Install}


def rules_are_on():
    """torch's rule for triu takes the mapped dim for one of the matrix's, and ours raises."""
    try:
        torch.vmap(torch.triu)(ONES)
    except RuntimeError:
        return True
    return False


def test_the_docs_show_the_table():
    page = (Path(treevmap.__file__).parent.parent / "docs/architecture.md").read_text()
    section = page.partition("## What treevmap installs in torch")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE) == [*ROWS]
    assert (*ROWS.values(),) == installs.TABLE


def test_only_the_table_registers_kernels():
    for path in Path(treevmap.__file__).parent.rglob("*.py"):
        assert "Library(" not in path.read_text() or path.name == "installs.py"


def test_importing_installs_nothing():
    code = "import treevmap; from treevmap.core.installs import TABLE as T; "
    code += "assert not any(row.is_installed or row.libraries or row.originals for row in T)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_installing_and_removing_can_be_repeated(row):
    def state():
        ops = (
            "aten::mm",
            "aten::rand",
            "aten::item",
            "aten::lstm.input",
            "aten::mul_.Tensor",
            "aten::eq.Tensor",
        )
        return [*map(torch._C._dispatch_dump, ops)], [getattr_static(*place) for place in places]

    vmap(torch.sin)(ONES)  # torch's own decompositions stay
    for other in (installs.TRACED_RULES, installs.FACTORS, installs.AUTOCAST):
        other.remove()  # these share kernels, so none can go alone
    row.install()
    places = [*row.originals]
    row.remove()
    before = state()
    for _ in range(2):
        row.install()
        row.install()
        assert state() != before
        row.remove()
        row.remove()
        assert state() == before


@may_loop
def test_an_interrupted_installation_loses_no_rule():
    def trace(frame, event, argument):
        if frame.f_globals["__name__"].startswith("treevmap") and next(calls) == moment:
            raise KeyboardInterrupt

    vmap(torch.sin)(ONES)
    complete = {key: len(handlers) for key, handlers in installs.RULES.handlers.items()}
    for moment in (5, 17, 60, 333, 1001):  # noqa: B007 - `trace` reads it
        installs.RULES.remove()
        calls = itertools.count()
        with pytest.raises(KeyboardInterrupt):
            try:
                sys.settrace(trace)
                vmap(torch.sin)(ONES)
            finally:
                sys.settrace(None)
        assert all(vmap(lambda _: rules_are_on() + ONES[0, 0] * 0)(ONES))
        assert {key: len(found) for key, found in installs.RULES.handlers.items()} == complete


class Broken(nn.Module):
    def forward(self, x):
        return vmap(lambda r: r @ torch.ones(7))(x)


@pytest.mark.parametrize(
    "trace",
    [
        lambda x: torch.export.export(Broken(), (x,)),
        lambda x: torch.export.export(Broken(), (x,), strict=True),
        lambda x: torch.compile(Broken(), backend="eager", fullgraph=True)(x),
    ],
)
def test_a_failed_trace_leaves_the_rules_off(trace):
    with pytest.raises(RuntimeError):
        trace(torch.ones(4, 3))
    assert not rules_are_on()


def test_a_compiled_graph_that_raises_leaves_the_rules_off():
    table = torch.ones(3)
    compiled = torch.compile(vmap(lambda i: table.gather(0, i)), backend="eager", fullgraph=True)
    assert_close(compiled(torch.tensor([[0], [1]])), torch.ones(2, 1))
    with pytest.raises(RuntimeError, match="index 9 is out of bounds"):
        compiled(torch.tensor([[0], [9]]))
    assert torch._C._functorch.maybe_current_level() is None
    assert not rules_are_on()


class Probe(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor(rules_are_on())


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_runs_outside_the_map(workers):
    loader = torch.utils.data.DataLoader(Probe(), 2, num_workers=workers)
    assert not treevmap.map_over(torch.clone, loader, batched=True).any()


def test_the_code_of_a_stream_runs_outside_the_map(mode):
    stream = (treevmap.cond(torch.tensor(True), lambda: 1, lambda: 2) for _ in range(2))
    assert treevmap.map_over(type, stream, mode=mode) == [int, int]


def test_a_map_while_ctrl_c_is_being_handled_raises_its_own_error(mode):
    with contextlib.suppress(KeyboardInterrupt):
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            with pytest.raises(RuntimeError, match="size"):
                vmap(lambda r: r + torch.ones(7), mode=mode)(ONES)
            is_done = True
    assert is_done
