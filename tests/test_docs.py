"""Every example in the README and the docs runs, and every link leads somewhere."""

import contextlib
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import DEVICE

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(set(ROOT.glob("docs/examples/*.py")) - {ROOT / "docs/examples/ranks.py"})


@pytest.fixture(autouse=True)
def as_a_reader_runs_them():
    with torch.device("cpu") if DEVICE != "cpu" else contextlib.nullcontext():
        yield


@pytest.fixture
def small_model(tmp_path, monkeypatch):
    """In place of a download."""
    from transformers import BertConfig, BertModel, BertTokenizer

    words = re.findall(r"[a-z]+|,", (ROOT / "docs/examples/dp_fine_tuning.py").read_text())
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(words))]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 64, "intermediate_size": 64}
    config = BertConfig(vocab_size=len(words), num_hidden_layers=1, num_attention_heads=2, **sizes)
    BertModel(config).save_pretrained(tmp_path)
    monkeypatch.setenv("MODEL", str(tmp_path))


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name
)
def test_page(page, tmp_path):
    assert "assert" in code_of(page)
    (script := tmp_path / "page.py").write_text(code_of(page))
    runpy.run_path(str(script))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example(path, capsys, request):
    if "from_pretrained" in path.read_text():
        request.getfixturevalue("small_model")
    runpy.run_path(str(path))  # each asserts its own results
    assert capsys.readouterr().out


def test_the_readme_counts_its_runs_rightly():
    runs, code = [], code_of(ROOT / "README.md")
    exec(
        code.replace("    return ball.replace", "    runs.append(1); return ball.replace"),
        {"runs": runs, "__name__": __name__},
    )
    assert "three runs" in code and len(runs) == 3


def test_torchrun_example():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    output = subprocess.run(
        [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", "docs/examples/ranks.py"],
        cwd=ROOT,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        check=True,
        stdout=subprocess.PIPE,
        text=True,
        timeout=180,
    ).stdout
    assert output.count("has all 1001 norms") == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
