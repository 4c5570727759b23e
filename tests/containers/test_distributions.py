import pytest
import torch
from oracle import loop
from support import identity
from torch import distributions as d
from torch.testing import assert_close
from torchrl.modules import TanhNormal

from treevmap import vmap

COVARIANCE = torch.eye(3) + 0.5
MAKERS = {
    "normal": lambda x: d.Normal(x, x.exp()),
    "categorical": lambda x: d.Categorical(logits=x),
    "beta": lambda x: d.Beta(x.exp(), 2.0),
    "independent": lambda x: d.Independent(d.Normal(x, 1.0), 1),
    "multivariate": lambda x: d.MultivariateNormal(x, COVARIANCE),
    "low rank": lambda x: d.LowRankMultivariateNormal(x, COVARIANCE[:, :2], torch.ones(3)),
    "mixture": lambda x: d.MixtureSameFamily(d.Categorical(torch.ones(3)), d.Normal(x, 1.0)),
    "log normal": lambda x: d.LogNormal(x, 1.0),
    "affine": lambda x: d.TransformedDistribution(
        d.Normal(x, 1.0), [d.AffineTransform(torch.arange(3.0), 2.0), d.ExpTransform(1).inv.inv]
    ),
    "reshaped": lambda x: d.TransformedDistribution(
        d.Normal(x, 1.0), [d.AffineTransform(x, 2.0), d.ReshapeTransform((3,), (3, 1))]
    ),
    "temperatures": lambda x: d.RelaxedBernoulli(x.exp(), logits=x),
    "torchrl": lambda x: TanhNormal(x, x.exp()),
    "relaxed": lambda x: d.RelaxedOneHotCategorical(torch.tensor(2.0), logits=x),
}


@pytest.mark.parametrize("shape", [(3, 3), (3, 3, 3)])
@pytest.mark.parametrize("name", MAKERS)
def test_in_and_out(name, shape, chunk_size):
    make, x = MAKERS[name], torch.randn(shape)
    whole = make(x)
    sample = (whole.expand(whole.batch_shape) if name == "mixture" else whole).sample()
    want = loop(lambda r, s: make(r).log_prob(s), x, sample)
    got = vmap(make, chunk_size=chunk_size)(x)
    assert (type(got), got.batch_shape) == (type(whole), whole.batch_shape)
    assert got.sample().shape == sample.shape
    assert_close(got.log_prob(sample), want)

    def score(example, value):
        assert example.batch_shape == whole.batch_shape[1:]
        return example.log_prob(value)

    assert_close(vmap(score, chunk_size=chunk_size)(whole, sample), want)


def test_rows_get_their_own_noise():
    got = vmap(lambda r: d.Independent(d.Normal(r, 1.0), 1))(torch.zeros(5, 2))
    assert len(got.rsample().unique(dim=0)) == 5


def test_negative_dims_count_within_the_batch_shape():
    x = torch.randn(2, 4, 3)
    got = vmap(identity, -1)(d.MultivariateNormal(x, COVARIANCE))
    assert got.batch_shape == (4, 2)
    assert_close(got.mean, x.transpose(0, 1))
