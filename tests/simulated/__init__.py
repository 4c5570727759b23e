"""The device "sim", an accelerator without hardware. Once installed, it stays in the process."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import types
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("backend.cpp")


def build():
    from torch.utils.cpp_extension import include_paths, library_paths

    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__file__.encode()).hexdigest()[:12]
    target = SOURCE.parent / "__pycache__" / f"backend-{torch.__version__}-{digest}.so"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        own = target.with_suffix(f".{os.getpid()}")
        paths = [f"-I{p}" for p in include_paths()] + [f"-L{p}" for p in library_paths()]
        flags = ["-std=c++20", "-shared", "-fPIC", "-w", "-lc10", "-ltorch_cpu"]
        subprocess.run(["c++", SOURCE, *paths, *flags, "-o", own], check=True)
        own.replace(target)
    return target


def variable(name):
    """One of the backend's counters and settings."""
    return ctypes.c_int64.in_dll(install(), name)


@contextlib.contextmanager
def setting(name, value):
    before, variable(name).value = variable(name).value, value
    try:
        yield
    finally:
        variable(name).value = before


def counting(name, run):
    before = variable(name).value
    run()
    return variable(name).value - before


def _module():
    """It has what torch asks of any backend, and so no list of generators."""
    module = types.ModuleType("torch.sim")
    module.fraction, module.has_started = 1.0, False
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: module.has_started,
        _lazy_init=lambda: setattr(module, "has_started", True),
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        device=lambda device: contextlib.nullcontext(),
        synchronize=lambda device=None: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_per_process_memory_fraction=lambda device=None: module.fraction,
        get_rng_state=lambda device=None: torch.ops.sim.get_state(),
        set_rng_state=lambda state, device=None: torch.ops.sim.set_state(state),
        manual_seed=lambda seed: torch.ops.sim.seed(seed % 2**63),
        manual_seed_all=lambda seed: module.manual_seed(seed),
    )
    return module


def _recurrent(op):
    """As in cuDNN, its dropout has a state that no generator shows."""
    hidden = torch.Generator().manual_seed(1)

    def on_cpu(value):
        if isinstance(value, list):
            return [*map(on_cpu, value)]
        return value.cpu() if isinstance(value, torch.Tensor) else value

    def kernel(*args):
        with torch.random.fork_rng([]):
            torch.set_rng_state(hidden.get_state())
            results = op(*map(on_cpu, args))
            hidden.set_state(torch.get_rng_state())
        is_single = isinstance(results, torch.Tensor)
        return results.to("sim") if is_single else tuple(part.to("sim") for part in results)

    return kernel


@functools.cache
def install():
    path = build()
    torch.ops.load_library(path)
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _module())
    torch.utils.generate_methods_for_privateuse1_backend()
    backend = ctypes.CDLL(path)
    backend.kernels = kernels = torch.library.Library("aten", "IMPL")
    aten = torch.ops.aten
    layers = aten.lstm.input, aten.lstm.data, aten.gru.input, aten.gru.data
    for op in (*layers, aten.lstm_cell.default, aten.gru_cell.default):
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            kernels.impl(op, _recurrent(op), key)
    return backend
