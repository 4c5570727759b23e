"""Sparse and nested inputs."""

import pytest
import torch
from support import may_loop, may_loop_in_torch, not_simulated
from torch.testing import assert_close

from treevmap import vmap

pytestmark = [
    not_simulated,
    may_loop,
    may_loop_in_torch,
    pytest.mark.filterwarnings(
        "ignore:Sparse CSR tensor support", "ignore:The PyTorch API of nested"
    ),
]
DENSE, W = torch.eye(3) * torch.arange(1.0, 5.0)[:, None, None], torch.arange(6.0).view(3, 2)
ROWS = [torch.arange(n * 3.0).view(n, 3) for n in (2, 4, 2, 1)]
KINDS = {
    "coo": lambda: DENSE.to_sparse(),
    "csr": lambda: DENSE.to_sparse_csr(),
    "jagged": lambda: torch.nested.nested_tensor(ROWS, layout=torch.jagged),
    "strided": lambda: torch.nested.nested_tensor(ROWS),
}
FUNCS = {
    "product": lambda a: a @ W,
    "double": lambda a: a * 2,
    "total": lambda a: a.to_dense().sum(0),
    "branch": lambda a: a.to_dense().sum() * (2 if a.to_dense().sum() > 7 else 3),
}


def check(got, func, batch):
    assert got.size(0) == 4
    for row in range(4):
        assert_close(got[row].to_dense(), func(batch[row]).to_dense())


@pytest.mark.parametrize("chunk", [None, 3, "auto"])
@pytest.mark.parametrize("name", FUNCS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_loops_answer_or_in_strict_mode_a_remedy(kind, name, chunk, mode):
    batch, func = KINDS[kind](), FUNCS[name]
    try:
        got = vmap(func, chunk_size=chunk, mode=mode)(batch)
    except (RuntimeError, ValueError) as error:
        assert mode == "strict"
        assert 'mode="auto"' in " ".join([str(error), *getattr(error, "__notes__", ())])
    else:
        check(got, func, batch)


@pytest.mark.parametrize("kind", KINDS)
def test_reduce_and_gradients(kind, chunk_size):
    batch, w = KINDS[kind](), W.clone().requires_grad_()
    got = vmap(lambda a: (a @ w).sum(0), chunk_size=chunk_size, mode="auto", reduce="sum")(batch)
    want = sum((batch[row] @ w).sum(0) for row in range(4))
    assert_close(*[(y, torch.autograd.grad(y.sum(), w)) for y in (got, want)])


def test_coo_chunks_stay_vectorized_in_strict_mode():
    check(vmap(FUNCS["double"], chunk_size=3)(DENSE.to_sparse()), FUNCS["double"], DENSE)
