"""Takes higher derivatives of PyTorch's own op samples with treevmap and with plain autograd.

`python tests/derivative_sweep.py [--samples N] [OP...]` prints what is wrong or raises.
"""

import argparse
import collections
import itertools
import sys
import warnings

import torch
from sweep import OPS, UNCOMPARABLE, is_float, is_random
from torch.autograd import functional
from torch.utils import _pytree as pytree

import treevmap

MODES = {"fwd": treevmap.jacfwd, "rev": treevmap.jacrev}
DIRECTIONS = 2
# These are custom ops, and torch takes the tangent of any custom op for zero.
WITHOUT_TANGENTS = "nn.functional.linear_cross_entropy.chunked"


def samples_of(op, most):
    """The later ones, since the first are often scalars, and without optional arguments."""
    if not op.supports_autograd or torch.double not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    samples = [
        sample
        for sample in op.sample_inputs("cpu", torch.double, requires_grad=True)
        if not isinstance(sample.input, torch.Tensor) or 1 < sample.input.numel() < 2000
    ]
    return samples[:: -max(1, -(-len(samples) // most))]


def as_function(op, sample, moves_all):
    """A scalar function of a few numbers, which move the op's arguments in random directions."""
    values, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, value in enumerate(values) if is_float(value) and value.requires_grad]
    directions = {
        place: torch.randn(*values[place].shape, DIRECTIONS, dtype=torch.double)
        for place in (places if moves_all else places[:1])
    }

    def function(steps):
        moved = [v.detach().clone() if is_float(v) else v for v in values]
        for place, direction in directions.items():
            moved[place] = moved[place] + (direction * steps).sum(-1)
        first, args, kwargs = pytree.tree_unflatten(moved, spec)
        result = sample.output_process_fn_grad(op.gradcheck_wrapper(op, first, *args, **kwargs))
        outputs = [*filter(is_float, pytree.tree_leaves(result))]
        assert all(y.dtype in (torch.double, torch.cdouble) for y in outputs)
        outputs = [y.abs() if y.is_complex() else y for y in outputs]
        # Some formulas fail only if the cotangent is a constant, as it is for a loss.
        return sum(((y + 0.5).sin() if moves_all or y.dim() else y).sum() for y in outputs)

    return function


def by_backward(func):
    """The gradient of the sum of `func`, as one gets it who trains on a derivative."""

    def slope(point):
        total = func(point := point.clone().requires_grad_()).sum() + 0 * point.sum()
        return torch.autograd.grad(total, point)[0]

    return slope


def by_differences(func, point, step):
    steps = step * torch.eye(DIRECTIONS, dtype=torch.double)
    return torch.stack([func(point + s) - func(point - s) for s in steps]) / (2 * step)


def is_close(got, want):
    return torch.allclose(got, want, rtol=1e-4, atol=1e-5 * max(1, want.abs().max()))


def forms_of(function, points):
    """For each form: its name, the function, its argument and what it should give."""
    slopes = torch.stack([functional.jacobian(function, point) for point in points])
    curvatures = torch.stack([functional.hessian(function, point) for point in points])
    if not is_close(by_differences(function, points[0], 1e-6), slopes[0]):
        return  # autograd's answer is a convention, as for an index that is written twice
    forms = {name: (MODES[name](function), slopes) for name in MODES}
    for outer, inner in itertools.product(MODES, repeat=2):
        forms[f"{outer}({inner})"] = MODES[outer](MODES[inner](function)), curvatures
    for name, (func, want) in forms.items():
        yield name, func, points[0], want[0]
        yield f"map {name}", treevmap.vmap(func), points, want
    yield "backward(fwd)", by_backward(forms["fwd"][0]), points[0], curvatures[0].sum(0)
    # Autograd's own third derivatives of the norm layers are wrong, so this takes differences.
    coarse, fine = (
        by_differences(lambda p: functional.hessian(function, p).sum(), points[0], step)
        for step in (1e-5, 1e-6)
    )
    if is_close(coarse, fine):
        yield "backward(fwd(rev))", by_backward(forms["fwd(rev)"][0]), points[0], fine


def verdict_on(func, points, want):
    try:
        got = func(points)
    except Exception as error:
        return f"raises {' '.join(str(error).split())[:110]}"
    return "right" if is_close(got, want) else "NaN" if got.isnan().all() else "wrong"


def sweep(name, most=2):
    """For each form that could be tried: "right", "wrong", "NaN", or what it raises."""
    op, found = OPS[name], {}
    for number, sample in enumerate([] if name.startswith(UNCOMPARABLE) else samples_of(op, most)):
        points = torch.randn(2, DIRECTIONS, dtype=torch.double) / 1000
        try:
            forms = [*forms_of(as_function(op, sample, moves_all=number % 2 == 0), points)]
            forms = [] if is_random(op, sample) else forms
        except Exception:  # autograd has no second derivative to compare with
            continue
        for form, func, given, want in forms:
            if want.isfinite().all():
                verdict = verdict_on(func, given, want)
                found[form] = max(found.get(form, "right"), verdict, key=severity)
    return found


def severity(verdict):
    return ["right", "raises", "NaN", "wrong"].index(verdict.split()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2, help="the most for each op")
    parser.add_argument("ops", nargs="*")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    totals, has_failed = collections.Counter(), False
    for name in arguments.ops or OPS:
        found = sweep(name, arguments.samples)
        totals.update(verdict.split()[0] for verdict in found.values())
        has_failed |= "wrong" in found.values() and not name.startswith(WITHOUT_TANGENTS)
        for verdict in dict.fromkeys(v for v in found.values() if v != "right"):
            print(name, [form for form in found if found[form] == verdict], verdict, flush=True)
    print(dict(totals))
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
