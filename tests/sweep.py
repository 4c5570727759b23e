"""Runs the samples of PyTorch's own op tests through treevmap and through a loop.

`python tests/sweep.py [--samples N] [OP...]` prints what differs or still loops.
With no op named, it rewrites the list in tests/sweep.md.
"""

import argparse
import collections
import concurrent.futures
import itertools
import multiprocessing
import sys
import warnings
from pathlib import Path

import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import treevmap

OPS = {op.name + (f".{op.variant_test_name}" if op.variant_test_name else ""): op for op in op_db}
FORMS = ("forward", "in place", "grad", "jvp", "nested")
COUNTED = FORMS[:3]
# Their results are unset memory, or depend on where a tensor lies in its storage.
UNCOMPARABLE = ("empty", "new_empty", "as_strided", "resize", "jiterator", "sparse", "to_sparse")
# The loop would be no reference here: torch's own tangent is wrong. See derivative_sweep.py.
WRONG_TANGENTS = ("triangular_solve", "scatter_reduce.prod")
SIZES = (2, 5)


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def is_float(value):
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def row_of(tensor, row):
    """Rows differ but stay valid: a scaled matrix is definite, and rolled indices in range."""
    if is_float(tensor):
        return tensor.detach() * (1 - row / 16)
    is_free = tensor.dtype is torch.bool and tensor.dim()
    return tensor.roll(row) if is_free or tensor.dtype is torch.long else tensor.clone()


def as_function(op, sample, form):
    """The op as a function of its tensors, and those tensors."""
    values, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, value in enumerate(values) if isinstance(value, torch.Tensor)]
    tensors = [values[place] for place in places]
    floats = [i for i, tensor in enumerate(tensors) if is_float(tensor)]

    def call(*given):
        filled = list(values)
        for place, tensor in zip(places, given, strict=True):
            filled[place] = tensor
        first, args, kwargs = pytree.tree_unflatten(filled, spec)
        if form == "in place":
            op.inplace_variant(first := first.clone(), *args, **kwargs)
            return [first]
        return pytree.tree_leaves(op(first, *args, **kwargs))

    def differentiated(*given):
        def of_floats(*own):
            swapped = dict(enumerate(given)) | dict(zip(floats, own, strict=True))
            return [y for y in call(*swapped.values()) if is_float(y)]

        own = tuple(given[i] for i in floats)
        if form == "jvp":
            return torch.func.jvp(of_floats, own, tuple(x.cos() for x in own))[1]
        outputs, pull = torch.func.vjp(of_floats, *own)
        return list(pull([y.cos() for y in outputs]))

    return differentiated if form in ("grad", "jvp") else call, tensors


def compare(func, tensors, mapped, dim, form, vmap, size):
    """A problem or None, and the number of launches. Raises LookupError if the loop fails."""
    rows = [
        [row_of(t, row) if is_mapped else t for t, is_mapped in zip(tensors, mapped, strict=True)]
        for row in range(size)
    ]
    try:
        want = [torch.stack(column) for column in zip(*[func(*row) for row in rows], strict=True)]
    except Exception as error:
        raise LookupError from error
    dims = tuple(dim if is_mapped else None for is_mapped in mapped)
    batches = [
        tensor if d is None else torch.stack(column, d)
        for tensor, column, d in zip(tensors, zip(*rows, strict=True), dims, strict=True)
    ]
    run = vmap(func, dims)
    if form == "nested":  # the outer map takes the last tensor, and has the same rows twice
        outer = (*[None] * (len(dims) - 1), 0)
        batches[-1], want = torch.stack([batches[-1]] * 2), [torch.stack([y, y]) for y in want]
        run = vmap(run, outer)
    try:
        with Launches() as launches:
            run(*batches)
        got = run(*batches)
    except Exception as error:
        return f"raises {' '.join(str(error).split())[:150]}", 0
    try:
        assert_close(list(got), want, rtol=1e-5, atol=1e-6, equal_nan=True, check_layout=False)
    except AssertionError as error:
        return f"differs {' '.join(str(error).split())[:150]}", 0
    return None, launches.count


def is_random(op, sample):
    if "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ()):
        return sample.kwargs.get("dropout_p", 1) != 0
    before = torch.get_rng_state()
    op(sample.input, *sample.args, **sample.kwargs)
    return not torch.get_rng_state().equal(before)


def samples_of(op, most):
    dtypes = op.supported_dtypes("cpu")
    dtype = next(
        (d for d in (torch.double, torch.float, torch.long, torch.cdouble) if d in dtypes), None
    )
    torch.manual_seed(0)
    samples = [] if dtype is None else list(op.sample_inputs("cpu", dtype))
    return samples[:: max(1, -(-len(samples) // most))]


def sweep(name, most=3, vmap=treevmap.vmap):
    """For each form of the op that could be tried: "ok", "loops", or what went wrong."""
    op, found = OPS[name], {}
    for sample in [] if name.startswith(UNCOMPARABLE) else samples_of(op, most):
        for form in [f for f in FORMS if f != "jvp" or name not in WRONG_TANGENTS]:
            func, tensors = as_function(op, sample, form)
            if not tensors or (form == "in place" and op.inplace_variant is None):
                continue
            if any(t.layout is not torch.strided for t in tensors) or is_random(op, sample):
                continue
            first, every = [i == 0 for i in range(len(tensors))], [True] * len(tensors)
            last = [first[::-1]] if form in ("forward", "grad") else []
            for mapped in dict.fromkeys(map(tuple, (first, every, *last))):
                try:
                    (a, few), (b, many) = (
                        compare(func, tensors, mapped, dim, form, vmap, size)
                        for dim, size in zip((-1, 0), SIZES, strict=True)
                    )
                except LookupError:
                    continue
                loops = form in COUNTED and many - few >= SIZES[1] - SIZES[0]
                verdict = a or b or ("loops" if loops else "ok")
                found[form] = max(found.get(form, "ok"), verdict, key=severity)
    return found


def severity(verdict):
    return ["ok", "loops", "raises", "differs"].index(verdict.split()[0])


def _work(job):
    name, most, library = job
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    return sweep(name, most, torch.vmap if library == "torch" else treevmap.vmap)


def write_page(results):
    lines = []
    for title, kind in (("Runs as a hidden loop", "loops"), ("Raises in strict mode", "raises")):
        forms = {
            n: [f for f in COUNTED if r.get(f, "").startswith(kind)] for n, r in results.items()
        }
        listed = [f"`{name}` ({', '.join(own)})" for name, own in sorted(forms.items()) if own]
        lines.append(f"**{title}** ({sum(map(len, forms.values()))} forms): {', '.join(listed)}.\n")
    count = sum(form in COUNTED for found in results.values() for form in found)
    text = "\n".join([f"Of {count:,} forms on torch {torch.__version__}:\n", *lines])
    page = Path(__file__).with_suffix(".md")
    before, rest = page.read_text().split(opening := "<!-- sweep -->\n")
    page.write_text(f"{before}{opening}{text}{rest[rest.index('<!-- end -->') :]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=12, help="the most for each op")
    parser.add_argument("--library", default="treevmap", choices=["treevmap", "torch"])
    parser.add_argument("ops", nargs="*")
    arguments = parser.parse_args()
    names = arguments.ops or list(OPS)
    jobs = zip(names, itertools.repeat(arguments.samples), itertools.repeat(arguments.library))
    with concurrent.futures.ProcessPoolExecutor(None, multiprocessing.get_context("fork")) as pool:
        results = dict(zip(names, pool.map(_work, jobs), strict=True))
    totals = collections.Counter()
    for name, found in results.items():
        totals.update(verdict.split()[0] for form, verdict in found.items() if form in COUNTED)
        for verdict in dict.fromkeys(v for v in found.values() if v != "ok"):
            print(name, [form for form in found if found[form] == verdict], verdict)
    print(dict(totals))
    if not arguments.ops and arguments.library == "treevmap":
        write_page(results)
    sys.exit(any(severity(v) == 3 for found in results.values() for v in found.values()))


if __name__ == "__main__":
    main()
