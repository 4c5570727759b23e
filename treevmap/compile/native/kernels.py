"""Compiles a block to a function that runs groups of examples, and launches it on threads."""

import concurrent.futures
import ctypes
import functools
import os
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from treevmap.compile.ir import Block, Loop, Reverse, Type, Var, loop_of
from treevmap.compile.native.arrays import Array, CallerRows, Shared, dense, dense_strides
from treevmap.compile.native.code import UNROLLED, Code, Machine, NoLowering
from treevmap.compile.native.lowering import ANY_LENGTH, Lowering
from treevmap.compile.native.support import LARGEST
from treevmap.compile.replay import Unexpected

# A launch passes one int64 table: these four slots, then each tensor's address and row stride.
_NEXT_ROW, _STOP, _COUNT, _STEPS, _TENSORS = range(5)
_FAILED, _INTERRUPTED = 1, 2
_MOST_THREADS = 1024  # they start as they are needed
_LEAST_WORK = 2_000_000  # lines of IR times groups of lanes. Less is not worth a thread


@functools.cache
def host() -> Machine:
    bits = {"AVX512": 512, "AVX2": 256}.get(torch.backends.cpu.get_cpu_capability(), 128)
    return Machine(lanes=max(bits // 32, 8), bits=bits, has_sleef=True)


@functools.lru_cache(256)
def kernel_of(block: Block, are_batched: tuple[bool, ...]) -> "Launch | None":
    """The compiled kernel of a block, or None if an op turns out to have no lowering."""
    general, steps = _for_any_length(block)
    kernel = _compiled(general, are_batched, host())
    return None if kernel is None else Launch(kernel, block.types_of(block.results), steps)


def _for_any_length(block: Block) -> tuple[Block, int]:
    """If `block` is a scan, return it with ANY_LENGTH steps, and its real length. Else with 0."""
    instruction = block.instructions[0]
    op, loop = instruction.op, loop_of(instruction.op)
    if loop is None or loop.steps is None:
        return block, 0
    xs, size = range(loop.carried, loop.carried + loop.scanned), len(loop.body.inputs)
    general: Loop | Reverse = replace(loop, steps=ANY_LENGTH)
    places, made = [*xs], instruction.outputs[loop.carried :]
    if type(op) is Reverse:
        places += [place for place, index in enumerate(op.seeded, size) if index >= loop.carried]
        made = [var for var, i in zip(instruction.outputs, op.wanted, strict=True) if i in xs]
        general = replace(op, loop=replace(loop, steps=ANY_LENGTH))
    long = [*[instruction.args[place] for place in places], *made]
    # A tensor that is captured or carried as well keeps its length.
    fixed = {var for index, var in enumerate(instruction.args) if index not in places}
    types = {var: block.types[var] for var in (*block.inputs, *block.results)}
    types |= {
        v: types[v]._replace(shape=(ANY_LENGTH, *types[v].shape[1:])) for v in {*long} - fixed
    }
    return replace(block, instructions=[instruction._replace(op=general)], types=types), loop.steps


class Kernel:
    def __init__(self, block: Block, are_batched: tuple[bool, ...], target: Machine) -> None:
        self.are_batched, self.lanes = are_batched, target.lanes
        self.has_loops = any(loop_of(step.op) is not None for step in block.walk())
        code = Code(target)
        self.scratch = _write_function(code, block, are_batched, self.has_loops)
        self.lines = len(code.lines)
        self.engine = _machine_code(code)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        self.function = signature(self.engine.get_function_address("kernel"))

    def run(self, table: "array[int]", held: object = None) -> None:
        """Run groups of examples until none is left. The GIL is released meanwhile."""
        arena = array("b", bytes(self.scratch + 64))
        self.function(table.buffer_info()[0], -(-arena.buffer_info()[0] // 64) * 64)


@functools.lru_cache(128)
def _compiled(block: Block, are_batched: tuple[bool, ...], target: Machine) -> Kernel | None:
    try:
        return Kernel(block, are_batched, target)
    except NoLowering:
        return None


class Launch:
    def __init__(self, kernel: Kernel, results: list[Type], steps: int) -> None:
        self.kernel, self.results, self.steps = kernel, results, steps

    def __call__(self, tensors: Sequence[Tensor], count: int) -> list[Tensor]:
        kernel = self.kernel
        pairs = zip(tensors, kernel.are_batched, strict=True)
        inputs = [_with_dense_rows(t, is_batched) for t, is_batched in pairs]
        outputs = [torch.empty(count, *t.shape, dtype=t.dtype, device="cpu") for t in self.results]
        numbers = [0, 0, count, self.steps]
        for tensor in (*inputs, *outputs):
            numbers += tensor.data_ptr(), tensor.itemsize * (*tensor.stride(), 0)[0]
        table = array("q", numbers)
        groups = -(-count // kernel.lanes)
        if kernel.has_loops or groups * kernel.lines > _LEAST_WORK:
            _run_on_threads(
                kernel, table, min(torch.get_num_threads(), groups), [*inputs, *outputs]
            )
        else:
            kernel.run(table)
        if table[_STOP]:
            raise Unexpected
        return outputs


def _with_dense_rows(tensor: Tensor, is_batched: bool) -> Tensor:
    if tensor.is_neg() or not tensor.data_ptr():  # a lazy negation, or lazy zeros
        tensor = tensor.detach().clone()
    if tensor.is_contiguous() or (
        is_batched and tensor.stride()[1:] == dense_strides(tensor.shape[1:])
    ):
        return tensor
    return tensor.detach().contiguous()


def _run_on_threads(kernel: Kernel, table: "array[int]", count: int, held: object) -> None:
    """Run `kernel` on `count` worker threads. This thread only waits, so that Ctrl-C reaches it.

    The workers keep the tensors in `held` alive, as they may still run after an interrupt.
    """
    try:
        runs = [_pool(os.getpid()).submit(kernel.run, table, held) for _ in range(count)]
        while concurrent.futures.wait(runs, 0.1).not_done:  # an endless wait can miss the signal
            pass
        for run in runs:
            run.result()
    except BaseException:
        table[_STOP] = _INTERRUPTED
        raise


@functools.cache
def _pool(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """One pool for each process id, since a forked process has none of its parent's threads."""
    return concurrent.futures.ThreadPoolExecutor(_MOST_THREADS, "treevmap")


# ---------------------------------------------------------------- the function around a block


def _write_function(code: Code, block: Block, are_batched: Sequence[bool], has_loops: bool) -> int:
    """Write the kernel's IR, and return the bytes that its arena needs."""

    def slot(index: int) -> str:
        return code.value(f"getelementptr i64, ptr %table, i64 {index}")

    def read(index: int, kind: str = "i64") -> str:
        return code.value(f"load {kind}, ptr {slot(index)}")

    def array_of(position: int, var: Var, is_batched: bool) -> Array:
        (shape, dtype, _), (pointer, stride) = block.types[var], places[position]
        if not is_batched:
            return dense(Shared(code, dtype, pointer), shape)
        starts = [code.value(f"mul i64 {row}, {stride}") for row in rows]
        pointers = [code.value(f"getelementptr i8, ptr {pointer}, i64 {start}") for start in starts]
        return dense(CallerRows(code, dtype, pointers), shape)

    lowering = Lowering(code, slot(_STOP), read(_STEPS))
    last, size = code.plus(read(_COUNT), -1), len(block.inputs)
    starts = range(_TENSORS, _TENSORS + 2 * (size + len(block.results)), 2)
    places = [(read(start, "ptr"), read(start + 1)) for start in starts]
    with code.forever():
        first = code.value(f"atomicrmw add ptr {slot(_NEXT_ROW)}, i64 {code.lanes} monotonic")
        code.go_on_if(code.value(f"icmp sle i64 {first}, {last}"), "exit")
        # Spare lanes of the last group repeat the last example.
        code.declarations.add("declare i64 @llvm.smin.i64(i64, i64)")
        rows = [
            code.value(f"call i64 @llvm.smin.i64(i64 {code.plus(first, lane)}, i64 {last})")
            for lane in range(code.lanes)
        ]
        inputs = [*map(array_of, range(size), block.inputs, are_batched)]
        # Reading the caller's rows is slow, so copy small inputs. With loops, copy larger ones too.
        largest = LARGEST if has_loops else UNROLLED
        for position, x in enumerate(inputs):
            if are_batched[position] and 0 < x.numel() <= largest:
                inputs[position] = lowering.arena.snapshot(x)
        outputs = [array_of(size + i, var, True) for i, var in enumerate(block.results)]
        lowering.outputs = dict(zip(block.results, outputs, strict=True))
        for output, result in zip(outputs, lowering.block(block, inputs), strict=True):
            output.copy_from(result)
    code.add(f"br label %exit\nfailed:\nstore volatile i64 {_FAILED}, ptr {lowering.stop}")
    code.add("br label %exit\nexit:")
    for tape in lowering.tapes:
        tape.free()
    return lowering.arena.bytes


def _machine_code(code: Code) -> Any:
    import llvmlite.binding as llvm  # it takes a while, and most programs never compile

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=2,
        jit=True,
    )
    widths = [f'"{name}-vector-width"="{code.target.bits}"' for name in ("min-legal", "prefer")]
    text = [
        *sorted(code.declarations),
        "define void @kernel(ptr %table, ptr noalias %arena) #0 {",
        code.text(),
        "ret void\n}",
        f"attributes #0 = {{ nounwind {' '.join(widths)} }}",
        "attributes #1 = { nounwind willreturn memory(none) }",
    ]
    module = llvm.parse_assembly("\n".join(text), llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine
