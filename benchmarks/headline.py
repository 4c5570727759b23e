"""The README's table and plot. They repeat figures from the tables of docs/performance.md."""

import re

# A title for the README, and the start of the row's title in docs/performance.md.
JOBS = {
    "Clipped per-example gradients, MLP": "MLP, clipped sum",
    "The same, ResNet": "ResNet with GroupNorm, clipped sum",
    "The same, GPT-2": "GPT-2 with tied embeddings, clipped sum",
    "The same, BERT with padding": "BERT with padding, clipped sum",
    "Training step of 16 MLPs": "A training step of 16 MLPs",
    "Forces on ragged molecules": "Forces on 1,500 molecules",
    "Metropolis chains": "512 Metropolis chains",
    "Gaussian kernel sums, compiled": "the same sums with `compile=True`",
    "`x + 1` on a tiny tensor": "`x + 1` on one",
    "Another `.item()` in every example": "`r - r.min().item()`",
}
_OURS = ("treevmap", 'mode="auto"')
_NOT_CONTENDERS = ("Ratio", "Batch gradient")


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
        {"Loop": "loop", "By hand": "by hand"}.get(name, name): float(match[1])
        / (1000 if match[2] == "µs" else 1)
        for name, match in found.items()
        if match and name not in _NOT_CONTENDERS
    }


def speedups(page):
    """For each job: how many times as fast as a loop, the fastest other way, and as that."""
    for title, start in JOBS.items():
        times = _times(next(row for name, row in _rows(page) if name.startswith(start)))
        ours = next(times.pop(name) for name in _OURS if name in times)
        best = min(times, key=times.get)
        yield title, times["loop"] / ours, best, times[best] / ours


def factor(ratio):
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.{1 if ratio >= 1.1 else 2}f}x"


def plot(rows, path):
    from matplotlib.figure import Figure

    titles, over_loop, names, over_best = zip(*rows, strict=True)
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    axes = figure.subplots()
    series = [
        (over_loop, "against a loop", [""] * len(names)),
        (over_best, "against the fastest alternative", [f" ({name})" for name in names]),
    ]
    for offset, (ratios, label, notes) in zip((-0.2, 0.2), series, strict=True):
        places = [place + offset for place in range(len(titles))]
        axes.barh(places, [ratio - 1 for ratio in ratios], 0.38, left=1, label=label)
        for place, ratio, note in zip(places, ratios, notes, strict=True):
            axes.text(max(1, ratio) * 1.05, place, factor(ratio) + note, va="center", size=8)
    axes.set_yticks(range(len(titles)), [title.replace("`", "") for title in titles])
    axes.set(xscale="log", xlim=(0.08, 150), xlabel="speed of treevmap (left of 1: it is slower)")
    axes.set_xticks([0.1, 1, 10, 100], ["0.1", "1", "10", "100"])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)
