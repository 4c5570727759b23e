"""The README's table. It repeats figures from the tables of docs/performance.md."""

import re

# A title for the README, and the start of the row's title in docs/performance.md.
JOBS = {
    "**Gradients:** clipped sum, MLP": "MLP, clipped sum",
    "The same, ResNet": "ResNet with GroupNorm, clipped sum",
    "The same, GPT-2": "GPT-2 with tied embeddings, clipped sum",
    "The same, BERT with padding and dropout": "BERT with dropout",
    "The same, with LoRA": "The same with LoRA",
    "Influence on 64 queries": "Each example against 64 queries",
    "**Simulations:** Metropolis chains": "2,048 Metropolis chains of 1,000 steps",
    "Adaptive Runge-Kutta solves": "8,000 adaptive Runge-Kutta",
    "Kalman filters": "1,000 Kalman filters",
    "Newton's method in each step": "4,096 implicit Euler",
    "**Containers:** a TensorDict of 100 tensors": "identity, TensorDict",
    "Forces on ragged molecules": "Forces on 1,500 molecules",
    "Training step of 4 TorchRL critics": "4 TorchRL critics",
    "Training step of 16 small MLPs": "A training step of 16 MLPs",
    "`x + 1` on a tiny tensor": "`x + 1` on one",
}
_OURS = ("treevmap", 'mode="auto"', "compile=True")
_NOT_CONTENDERS = ("Ratio", "Batch gradient", "Eager", "First call", "Peak")


def _cells(line):
    return [cell.strip(" *") for cell in line.split("|")[1:-1]]


def _rows(page):
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, _, *rows = map(_cells, table.splitlines())
        yield from ((row[0], dict(zip(header[1:], row[1:], strict=True))) for row in rows)


def _times(row):
    """By contender, in any one unit. One that refused the job or got it wrong is left out."""
    others = row.pop("Other peers", "")
    row |= dict(peer.split(": ") for peer in others.split("; ") if peer)
    found = {name: re.fullmatch(r"([\d.]+)(?: (.s) ±\d+%)?", cell) for name, cell in row.items()}
    return {
        {"Loop": "loop", "By hand": "by hand"}.get(name, name.replace(", ", " ")): float(match[1])
        / (1000 if match[2] == "µs" else 1)
        for name, match in found.items()
        if match and not name.startswith(_NOT_CONTENDERS)
    }


def speedups(page):
    """For each job: how many times as fast treevmap is as each other way, the fastest first."""
    for title, start in JOBS.items():
        times = _times(next(row for name, row in _rows(page) if name.startswith(start)))
        ours = next(times.pop(name) for name in _OURS if name in times)
        yield title, {name: times[name] / ours for name in sorted(times, key=times.get)}


def factor(ratio):
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.{1 if ratio >= 1.1 else 2}f}x"
