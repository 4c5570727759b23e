import logging
import pickle

import cloudpickle
import psutil
import pytest
import torch
from support import DEVICE, chunk_length, host_only, recording
from torch import nn
from torch.testing import assert_close

from treevmap import MemoryBudgetWarning, vmap
from treevmap.pipeline.chunks import sizing
from treevmap.pipeline.chunks.meter import free_memory

KIB = 256  # float32 elements


def needs(kib):
    """A function whose one large temporary takes `kib` KiB for each example."""
    return lambda x: (x + torch.zeros(()).expand(kib * KIB)).sum()


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GiB", 2 << 30), ("500MB", 500_000_000), ("1.5 gb", 1_500_000_000), (" 3kib", 3072)],
)
def test_units(text, size):
    assert sizing.parse_budget(text) == size


def test_budget_picks_the_largest_chunk_and_remembers_it(caplog):
    sizes, x = [], torch.randn(100)
    mapped = vmap(recording(sizes, needs(100)), chunk_size="1050KiB")
    with caplog.at_level(logging.DEBUG, "treevmap"):
        assert_close(mapped(x), x * 100 * KIB, rtol=1e-4, atol=0)
    assert sizes == [1, 4, *[10] * 9, 5] and "chunks of 10 examples" in caplog.text
    sizes.clear()
    mapped(x[:25])
    assert sizes == [10, 10, 5]
    sizes.clear()
    mapped(x.double()[:, None])
    assert sizes[:3] == [1, 4, 5]


def test_shared_arguments_are_part_of_the_signature():
    sizes, x = [], torch.randn(40)
    mapped = vmap(recording(sizes, lambda x, w: (x * w).sum()), (0, None), chunk_size="1050KiB")
    mapped(x, torch.ones(50 * KIB))
    sizes.clear()
    mapped(x, torch.ones(200 * KIB))
    assert max(sizes) == 5


def test_fixed_cost_is_told_from_cost_per_example():
    sizes, w = [], torch.ones(900 * KIB)

    def func(x):
        fixed = w * 2
        return needs(10)(x) + fixed[0]

    vmap(recording(sizes, func), chunk_size="1005KiB")(torch.randn(50))
    assert max(sizes) == 10


def test_random_draws_count_per_example():
    sizes = []
    func = recording(sizes, lambda x: x + torch.rand(100 * KIB).sum())
    vmap(func, randomness="different", chunk_size="1050KiB")(torch.randn(50))
    assert max(sizes) == 10


def test_stacked_members_count():
    sizes, members = [], nn.ModuleList(nn.Linear(100 * KIB, 1, bias=False) for _ in range(12))
    func = recording(sizes, torch.sum)
    with torch.no_grad():
        vmap(lambda m: func(m.weight), chunk_size="350KiB")(members)
    assert max(sizes) == 3


def test_one_example_over_budget_warns_once():
    sizes = []
    mapped = vmap(recording(sizes, needs(2048)), chunk_size="1MiB")
    with pytest.warns(MemoryBudgetWarning, match="one example needs 2 MiB") as caught:
        mapped(torch.ones(4))
        mapped(torch.ones(4))
    assert sizes == [1] * 8 and len(caught) == 1 and caught[0].filename == __file__


@host_only
def test_auto_keeps_small_work_whole_and_splits_large_work():
    sizes = []
    small = vmap(recording(sizes, torch.sin), chunk_size="auto")
    small(torch.ones(500))
    small(torch.ones(500))
    assert sizes == [1, 4, 495, 500]
    sizes.clear()
    vmap(recording(sizes, needs(1024)), chunk_size="auto")(torch.ones(80))
    assert 4 <= max(sizes) <= 32


def test_auto_stays_within_free_memory(monkeypatch):
    monkeypatch.setattr(sizing, "free_memory", lambda device: 100 << 20)
    sizes, w = [], torch.ones(8192 * KIB * 4)
    func = recording(sizes, lambda x: needs(8192)(x) + w.sum())
    vmap(func, chunk_size="auto")(torch.ones(14))
    assert max(sizes) == 6


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/a/b", "a", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/a/b",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_container_limits(tmp_path, line, folder, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text("MemAvailable: 8000 kB\n")
    assert free_memory(torch.device("cpu"), tmp_path) == 8000 * 1024
    (tmp_path / "proc/self/cgroup").write_text(line)
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    (group / files[0]).write_text("5000\n")
    (group / files[1]).write_text("3000\n")
    (group / "memory.stat").write_text(f"{files[2]} 500\n")
    assert free_memory(torch.device("cpu"), tmp_path) == 2500


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({"memory.max": "max", "memory.high": "4000"}, 1000),
        ({"memory.max": "3500", "memory.high": "4000"}, 500),
        ({"memory.max": "5000", "memory.stat": "active_file 70\nslab_reclaimable 5\nanon 9"}, 2075),
    ],
)
def test_soft_limits_and_reclaimable_cache(tmp_path, files, free):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/")
    (group := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    for name, text in (files | {"memory.current": "3000"}).items():
        (group / name).write_text(text)
    assert free_memory(torch.device("cpu"), tmp_path) == free


def test_free_memory_without_proc(tmp_path):
    want = psutil.virtual_memory().available
    assert free_memory(torch.device("cpu"), tmp_path) == pytest.approx(want, rel=0.3)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."),
        RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("FIND was unable to find an engine to execute this computation"),
    ],
    ids=str,
)
def test_every_wording_of_a_shortage(error):
    def func(x):
        if chunk_length(x) > 4:
            raise error
        return x * 2

    assert vmap(func, chunk_size="1GB")(torch.ones(20)).tolist() == [2] * 20


def test_a_ceiling_lifts_once_the_shortage_has_passed():
    sizes, limit, x = [], 10, torch.ones(45)

    def func(x):
        if sizes[-1] > limit:
            raise torch.OutOfMemoryError
        return x

    mapped = vmap(recording(sizes, func), chunk_size="1GB")
    for _ in range(20):
        mapped(x)
    assert 2 <= sizes.count(45) <= 4  # while it lasts, ever fewer calls try the whole batch
    limit = 45
    for _ in range(20):
        mapped(x)
    assert sizes[-2:] == [45, 45]


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("chunk", ["auto", "1GB"])
@pytest.mark.parametrize("mode", ["strict", "auto"])
def test_out_of_memory_halves_and_resumes(chunk, mode, grad_mode):
    sizes = []

    def func(x):
        if sizes[-1] > 10:
            raise torch.OutOfMemoryError
        return x * 2

    with grad_mode():
        x = torch.arange(45.0)
        assert_close(vmap(recording(sizes, func), chunk_size=chunk, mode=mode)(x), x * 2)
    assert sizes == [1, 4, 40, 20, 10, 10, 10, 10]


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_out_of_memory_after_a_write_is_not_retried(grad_mode):
    def func(x):
        x.add_(1)
        if chunk_length(x) > 4:
            raise torch.OutOfMemoryError
        return x

    with grad_mode(), pytest.raises(torch.OutOfMemoryError) as error:
        vmap(func, chunk_size="auto")(x := torch.zeros(30))
    assert x.max() == 1 and "already written" in error.value.__notes__[0]


def test_out_of_memory_on_one_example_raises():
    with pytest.raises(RuntimeError, match="allocate memory" if DEVICE == "cpu" else None):
        vmap(lambda x: x + torch.empty(1 << 50), chunk_size="auto")(torch.ones(3))


def test_out_of_memory_after_a_write_to_a_captured_tensor_is_not_retried():
    count = torch.zeros(())

    def func(x):
        count.add_(1)
        if chunk_length(x) > 4:
            raise torch.OutOfMemoryError
        return x

    with pytest.raises(torch.OutOfMemoryError):
        vmap(func, chunk_size="auto")(torch.zeros(30))
    assert count == 3


@pytest.mark.parametrize("options", [{"chunk_size": "auto"}, {"chunk_size": "1MB"}, {}])
def test_survives_pickling(options, mode):
    mapped, x = vmap(lambda r: r.sum(), mode=mode, **options), torch.randn(9, 2)
    for _ in range(2):  # before and after it has learned a size
        assert_close(pickle.loads(cloudpickle.dumps(mapped))(x), mapped(x))
