"""Under `seed=`, a random op gives what torch's own does, apart from the numbers."""

import pytest
import torch
import torch.nn.functional as F
from support import host_only
from torch import ones
from torch.testing import assert_close

from treevmap import vmap

pytestmark = [host_only, pytest.mark.parametrize("mode", ["strict", "loop"])]
COUNT = 4000


def seeded(func, mode):
    return vmap(func, batch_size=2, seed=0, mode=mode)()[0]


def empty(dtype):
    return torch.empty(COUNT, dtype=dtype)


REFUSED = {
    "a negative size": lambda: torch.rand(-1),
    "a sparse layout": lambda: torch.rand(3, layout=torch.sparse_coo),
    "a sparse model": lambda: torch.rand_like(ones(3).to_sparse()),
    "a leaf": lambda: ones(3, requires_grad=True).normal_(),
    "randperm uint8": lambda: torch.randperm(257, dtype=torch.uint8),
    "randperm half": lambda: torch.randperm(2050, dtype=torch.half),
    "randperm bool": lambda: torch.randperm(2, dtype=torch.bool),
    "randperm complex": lambda: torch.randperm(2, dtype=torch.cfloat),
    "bernoulli of ints": lambda: torch.bernoulli(ones(3).long()),
    "bernoulli complex": lambda: empty(torch.cfloat).bernoulli_(ones(())),
    "bernoulli that grows": lambda: torch.empty(3).bernoulli_(ones(2, 3)),
    "normal of ints": lambda: torch.normal(ones(3).long(), 1.0),
    "multinomial of nothing": lambda: torch.multinomial(ones(2, 0), 1, True),
    "multinomial into floats": lambda: torch.multinomial(ones(3), 1, out=ones(1)),
    "dropout above 1": lambda: torch.native_dropout(ones(3), 1.5, True),
    "dropout of ints": lambda: torch.native_dropout(ones(3).long(), 0.5, True),
    "rrelu of ints": lambda: F.rrelu(ones(3).long(), training=True),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_torch_refuses(name, mode):
    for call in (REFUSED[name], lambda: seeded(REFUSED[name], mode)):
        with pytest.raises(RuntimeError):
            call()


DRAWS = {
    "randint wide": lambda: torch.randint(6 * 10**18, (COUNT,)),
    "random_ of all words": lambda: empty(torch.float64).random_(-(2**63), None),
    "complex normal_": lambda: empty(torch.cfloat).normal_(2, 3),
    "complex uniform_": lambda: empty(torch.cfloat).uniform_(2, 3),
    "complex normal": lambda: torch.normal(ones(COUNT, dtype=torch.cfloat), 2.0),
    "randperm uint8": lambda: torch.randperm(256, dtype=torch.uint8),
    "randperm half": lambda: torch.randperm(2049, dtype=torch.half),
}


@pytest.mark.parametrize("name", DRAWS)
def test_quartiles(name, mode):
    def quartiles(values):
        parts = torch.view_as_real(values.cdouble())
        return parts.quantile(torch.tensor([0.25, 0.5, 0.75]).double(), 0)

    got, want = seeded(DRAWS[name], mode), DRAWS[name]()
    assert got.dtype is want.dtype
    spread = float((quartiles(want)[2] - quartiles(want)[0]).max())
    assert_close(quartiles(got), quartiles(want), rtol=0, atol=spread / 8)


@pytest.mark.parametrize("low", [0, -(2**62), -(2**63)])
@pytest.mark.parametrize("high", [2**61 + 2**60, 2**62, 2**63 - 1])
def test_wide_ranges_are_even(low, high, mode):
    values = seeded(lambda: torch.randint(low, high, (COUNT,)), mode)
    assert low <= values.min() and values.max() < high
    assert abs((values < (low + high) // 2).double().mean() - 0.5) < 0.03
    assert abs((values % 2).double().mean() - 0.5) < 0.03


@pytest.mark.filterwarnings("ignore:to - 1 is out of bounds")
def test_rounding_does_not_reach_the_end_of_a_range(mode):
    assert seeded(lambda: empty(torch.bfloat16).random_(0, 1000), mode).max() == 996


MODELS = {
    "transposed": ones(2, 3, 4).permute(1, 2, 0),
    "with gaps": ones(4, 6).t()[::2],
    "expanded": ones(5).expand(3, 5),
    "channels last": ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
}
LIKES = [
    torch.rand_like,
    lambda x: torch.randint_like(x, 5),
    lambda x: torch.randn_like(x, memory_format=torch.contiguous_format),
    lambda x: torch.rand_like(ones(2, 3, 4, 5), memory_format=torch.channels_last),
    lambda x: torch.native_dropout(x, 0.5, True)[1],
]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("draw", LIKES)
def test_strides_are_torchs_and_do_not_change_the_numbers(name, draw, mode):
    x = MODELS[name]
    assert tuple(seeded(lambda: torch.tensor(draw(x).stride()), mode)) == draw(x).stride()
    assert seeded(lambda: draw(x), mode).equal(seeded(lambda: draw(x.contiguous()), mode))


@pytest.mark.parametrize("draw", [torch.bernoulli, lambda x: torch.normal(x, x)])
def test_the_gradient_of_a_draw_is_zero(draw, mode):
    x = torch.full((2, 3), 0.5, requires_grad=True)
    got, want = vmap(draw, seed=0, mode=mode)(x), draw(x)
    assert_close(torch.autograd.grad(got.sum(), x), torch.autograd.grad(want.sum(), x))


def test_meta_tensors(mode):
    x = ones(2, 3, device="meta")
    assert vmap(lambda x: torch.normal(x, x).bernoulli(), seed=0, mode=mode)(x).shape == x.shape
