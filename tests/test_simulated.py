"""Runs the tests in which devices matter most once more, on the simulated accelerator."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import host_only

NAMES = (
    "accelerator",
    "checkpoint",
    "chunks",
    "ensembles",
    "factored",
    "ranks",
    "recording",
    "reduce",
    "sizing",
)


@host_only
@pytest.mark.skipif(shutil.which("c++") is None, reason="the device needs a C++ compiler")
def test_on_the_simulated_device():
    files = [next(Path(__file__).parent.rglob(f"test_{name}.py")) for name in NAMES]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files],
        env=os.environ | {"TEST_DEVICE": "sim", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=540,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
