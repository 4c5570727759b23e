"""Runs the samples of PyTorch's own op tests as native kernels, against eager torch.

`python tests/lowering_sweep.py [--samples N] [OP...]` prints what differs, and the lowerings that
no sample has reached.
"""

import argparse
import concurrent.futures
import math
import multiprocessing
import sys
import warnings

import torch
from sweep import OPS, UNCOMPARABLE, as_function, is_float, is_random, row_of
from torch.testing import assert_close

from treevmap.compile.ir import type_of
from treevmap.compile.native import kernels, lowering
from treevmap.compile.native.decompositions import DECOMPOSITIONS
from treevmap.compile.native.ops import RULES
from treevmap.compile.native.scalars import POINTWISE
from treevmap.compile.native.support import LARGEST, can_lower
from treevmap.compile.replay import Unexpected, recorded
from treevmap.core.installs import RULES as BATCHING_RULES

DTYPES = (torch.float32, torch.float64, torch.int64, torch.int8, torch.uint8, torch.bool)
FLOAT_EDGES = (
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    2.5,
    -3.5,
    1e-40,
    1e30,
    -90.0,
    math.inf,
    -math.inf,
    math.nan,
)
reached = set()


def edges_like(tensor, seed, name):
    if tensor.dtype is torch.bool:
        values = [False, True]
    elif is_float(tensor):
        # torch's own remainder depends on the tensor's size where the quotient overflows.
        divides = any(word in name for word in ("floor", "fmod", "remainder"))
        values = [value for value in FLOAT_EDGES if value != 1e-40 or not divides]
    else:
        limits = torch.iinfo(tensor.dtype)
        values = [0, 1, 2, 7, 64, limits.max, limits.min, *[-1, -3] * bool(limits.min)]
    picks = torch.randint(len(values), tensor.shape, generator=torch.Generator().manual_seed(seed))
    return torch.tensor(values, dtype=tensor.dtype)[picks]


def kernel_for(func, tensors, are_batched):
    """None if some op has no lowering."""
    try:
        block = recorded(func, [*map(type_of, tensors)])
    except Exception:
        return None
    if not block.instructions or not all(
        can_lower(s, block.types, LARGEST) for s in block.instructions
    ):
        return None
    return kernels.kernel_of(block, are_batched)


def problem_of(func, launch, rows, are_batched, is_loose):
    columns = zip(zip(*rows, strict=True), are_batched, strict=True)
    batches = [torch.stack(column) if is_batched else column[0] for column, is_batched in columns]
    try:
        want = [torch.stack(column) for column in zip(*[func(*row) for row in rows], strict=True)]
    except (RuntimeError, IndexError) as error:
        if not any(
            word in str(error) for word in ("ZeroDivision", "out of bounds", "out of range")
        ):
            return None
        want = None
    try:
        got = launch(batches, len(rows))
    except Unexpected:
        return None if want is None else "fails a check"
    if want is None:
        return "does not fail"
    for ours, theirs in zip(got, want, strict=True):
        digits = 1e-3 if is_loose else 2e-6
        rtol = 0 if not is_float(theirs) else digits if theirs.itemsize == 4 else digits * 1e-6
        try:
            assert_close(
                ours,
                theirs,
                rtol=rtol,
                atol=rtol if is_loose else 1e-37 * bool(rtol),
                equal_nan=True,
            )
        except AssertionError as error:
            return " ".join(str(error).split())[:200]
    return None


def problems_of(name, most, dtypes=DTYPES):
    """For each sample that has a kernel: None, or what went wrong."""
    op, found = OPS[name], []
    BATCHING_RULES.install()
    is_primitive = op.aten_name in POINTWISE or name in POINTWISE
    for dtype in [dtype for dtype in dtypes if dtype in op.supported_dtypes("cpu")]:
        if name == "topk" and not dtype.is_floating_point:  # torch does not say which tie wins
            continue
        torch.manual_seed(0)
        samples = [s for s in op.sample_inputs("cpu", dtype) if all(getattr(s.input, "shape", ()))]
        for number, sample in enumerate(samples[::-1][:: max(1, -(-len(samples) // most))]):
            func, tensors = as_function(op, sample, "forward")
            are_batched = tuple(
                place == 0 or (place + number) % 2 == 1 for place in range(len(tensors))
            )
            if not tensors or is_random(op, sample):
                continue
            if (launch := kernel_for(func, tensors, are_batched)) is None:
                continue
            pairs = list(zip(tensors, are_batched, strict=True))
            tries = [([[row_of(t, row) if b else t for t, b in pairs] for row in range(3)], True)]
            if is_primitive or name in WITH_EDGES:
                rows = [
                    [edges_like(t, row * 8 + i if b else i, name) for i, (t, b) in enumerate(pairs)]
                    for row in range(11)
                ]
                tries += [(rows, not is_primitive), *[([row], True) for row in rows[:3]]]
            for rows, is_loose in tries:
                problem = problem_of(func, launch, rows, are_batched, is_loose)
                found.append(problem and f"{name} {dtype} {sample.summary()[:150]}: {problem}")
    return found


WITH_EDGES = [
    "amax",
    "amin",
    "argmax",
    "argmin",
    "max.reduction_with_dim",
    "min.reduction_with_dim",
    "max.binary",
    "min.binary",
    "any",
    "all",
    "cumprod",
    "div.floor_rounding",
    "div.trunc_rounding",
    "div.no_rounding_mode",
    "index_select",
    "gather",
    "softmax",
    "log_softmax",
    "logsumexp",
    "isfinite",
    "isinf",
    "nan_to_num",
    "nn.functional.relu",
    "nn.functional.softplus",
    "bool",
    "double",
    "float",
    "int",
    "long",
]


def _note_lowerings():
    original = lowering.Lowering._instruction

    def instruction(self, step, *args):
        reached.add(str(step.op))
        return original(self, step, *args)

    lowering.Lowering._instruction = instruction


def _work(name, most):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    return problems_of(name, most), reached


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--samples", type=int, default=3)
    arguments = parser.parse_args()
    names = arguments.ops or [name for name in OPS if not name.startswith(UNCOMPARABLE)]
    _note_lowerings()
    counts, context = [0, 0, 0], multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
        for found, ops in pool.map(_work, names, [arguments.samples] * len(names)):
            reached.update(ops)
            problems = [*filter(None, found)]
            counts = [
                a + b for a, b in zip(counts, (bool(found), len(found), len(problems)), strict=True)
            ]
            for problem in problems[:3]:
                print(problem, flush=True)
    print("{} ops have kernels. Of {} runs, {} differ.".format(*counts))
    missed = {*map(str, (*RULES, *DECOMPOSITIONS))} - reached
    missed |= POINTWISE.keys() - {
        name.split(".")[1] for name in reached if name.startswith("aten.")
    }
    if not arguments.ops:
        print("Not reached:", *sorted(missed))
    sys.exit(bool(counts[2]) or not counts[0])


if __name__ == "__main__":
    main()
