"""The table in docs/migrating.md, against JAX itself."""

import numpy as np
import pytest
import torch
from support import host_only

import treevmap
from treevmap import vmap

pytestmark = [host_only, pytest.mark.xdist_group("jax")]
X = np.array([[1.0, -2.0, 3.0], [-4.0, 5.0, -6.0]], dtype=np.float32)


@pytest.fixture(scope="module")
def jax():
    import jax

    return jax


def same(ours, theirs):
    np.testing.assert_allclose(ours.detach(), theirs, rtol=1e-5)


def cubes(x):
    return (x**3).sum()


def test_maps(jax):
    x = torch.tensor(X)
    same(vmap(abs, 1, 0)(x), jax.vmap(abs, 1, 0)(X))
    same(vmap(lambda: x, batch_size=3)(), jax.vmap(lambda: X, axis_size=3)())
    same(vmap(cubes, chunk_size=1)(x), jax.lax.map(cubes, X, batch_size=1))
    same(vmap(cubes, reduce="sum")(x), jax.jit(jax.vmap(cubes))(X).sum(0))
    same(vmap(lambda a, b: a * b, {"a": 0, "b": 0})(x, b=x), jax.vmap(lambda a, b: a * b)(X, b=X))
    vmap(cubes, checkpoint=True)(x.requires_grad_()).sum().backward()
    same(x.grad, jax.grad(lambda x: jax.vmap(jax.checkpoint(cubes))(x).sum())(X))


@pytest.mark.parametrize("name", ["grad", "jacrev", "jacfwd", "hessian"])
def test_derivatives(jax, name):
    same(getattr(treevmap, name)(cubes)(torch.tensor(X)), getattr(jax, name)(cubes)(X))


def test_values_and_integers(jax):
    ours, theirs = treevmap.grad_and_value(cubes)(torch.tensor(X)), jax.value_and_grad(cubes)(X)
    same(ours[0], theirs[1])
    same(ours[1], theirs[0])
    assert treevmap.grad(sum)([torch.tensor(1.0), torch.tensor(2)])[1] is None
    with pytest.raises(TypeError):
        jax.grad(sum)([1.0, 2])


def test_a_complex_gradient_is_the_conjugate(jax):
    ours = treevmap.grad(lambda z: (z * z).real)(torch.tensor(1 + 2j))
    same(ours, np.conj(jax.grad(lambda z: (z * z).real)(1 + 2j)))


def test_control_flow(jax):
    def func(flow, x):
        x = flow.cond(x.sum() > 0, lambda x: x * 2, lambda x: -x, x)
        return flow.while_loop(lambda x: x.sum() < 30, lambda x: x + 1, x)

    theirs = jax.vmap(lambda x: func(jax.lax, x))(X)
    same(vmap(lambda x: func(treevmap, x))(torch.tensor(X)), theirs)


def test_trees_draws_and_writes(jax):
    class Box:
        def __init__(self, value):
            self.value = value

    jax.tree_util.register_pytree_node(Box, lambda b: ([b.value], None), lambda _, c: Box(*c))
    theirs = jax.tree.map(lambda *xs: jax.numpy.stack(xs), *map(Box, X))
    same(treevmap.stack([*map(Box, torch.tensor(X))]).value, theirs.value)
    draws = jax.vmap(jax.random.uniform)(jax.random.split(jax.random.key(0), 5))
    ours = vmap(lambda: torch.rand(()), batch_size=5, randomness="different")()
    assert len(ours.unique()) == len(set(draws.tolist())) == 5
    vmap(lambda r: r.__setitem__(1, 0))(x := torch.tensor(X))
    same(x, jax.vmap(lambda r: r.at[1].set(0))(X))
