"""The tables and the chart of docs/performance.md, from results.json."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import HERE

RESULTS = HERE / "results.json"
PAGE, CHART = HERE.parent / "docs/performance.md", HERE.parent / "docs/performance.svg"

WIDE = 1.25  # The range of the runs is shown if the slowest took this many times as long as the fastest.
SUITES = {
    "waiting": "Time that a training loop waits",
    "recipe": "Speech recipes",
    "parquet": "Parquet",
    "audio": "Audio and Lhotse",
    "shards": "WebDataset",
    "sources": "Composition",
    "kaldi": "Kaldi tables",
    "features": "Feature transforms",
    "egs": "Kaldi egs",
    "making": "Making egs",
    "chain": "The chain objective",
    "ctf": "CTF and CBF",
    "cntk": "The CNTK front",
    "images": "Images",
    "convert": "The command line",
    "scale": "Large and remote corpora",
}
HEADLINES = {
    "recipe/augment": ("FLAC, augmented, to filter banks", "Lhotse"),
    "recipe/whisper": ("Parquet to Whisper's features", "datasets"),
    "audio/shar": ("FLAC in Shar", "Lhotse"),
    "parquet/flac": ("FLAC in Parquet", "datasets"),
    "shards/flac": ("Shards of FLAC", "WebDataset"),
    "shards/npy": ("Shards of .npy features", "WebDataset"),
    "kaldi/float": ("Kaldi features and alignments", "DataLoader"),
    "kaldi/compressed": ("The same, compressed", "DataLoader"),
    "egs/batches": ("Chain egs into batches", "Kaldi"),
    "making/get-chain": ("Making chain egs", "Kaldi"),
    "ctf/floats": ("CTF", "CNTK"),
    "cntk/frames": ("HTK and MLF frames", "CNTK"),
    "images/recipe": ("JPEGs, first epoch", "Grain"),
    "images/cached": ("JPEGs, cached epochs", "Grain"),
}


def load():
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def record(name, result):
    rounded = json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 4))
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in {**load(), name: rounded}.items())
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def fastest_peer(result):
    return min(result["peers"].items(), key=lambda peer: peer[1]["seconds"], default=(None, None))


def ratio(result):
    return fastest_peer(result)[1]["seconds"] / result["stoker"]["seconds"]


def _seconds(value):
    return "" if value is None else f"{value:.2f} s" if value >= 0.1 else f"{value * 1000:.0f} ms"


def _figures(result):
    extra = {
        key: value for key, value in result.items() if key not in ("seconds", "memory_mb", "work", "range")
    }
    shown = {key: value if isinstance(value, str | int) else f"{value:.3g}" for key, value in extra.items()}
    notes = "".join(f"; {key.replace('_', ' ')} {value}" for key, value in shown.items())
    low, high = result["range"]
    spread = f" ({low:.2g}-{high:.2g})" if high > WIDE * low and high > 0.1 else ""
    return f"{_seconds(result['seconds'])}{spread}, {result['memory_mb']:.0f} MB{notes}"


def _row(result):
    name, peer = fastest_peer(result)
    compared = ["", "", ""]
    if peer:
        target, gain = result["target"], ratio(result)
        missed = " (missed)" if target and gain < target else ""
        shown = f"**{gain:.2f}x**" if gain < 3 else f"**{gain:.1f}x**"
        compared = [f"{name}: {_figures(peer)}", shown, f"{target:g}x{missed}" if target else ""]
    cells = [result["title"], _figures(result["stoker"]), *compared, _seconds(result["reading"])]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "torch"))
    return f"Measured on {os.cpu_count()} cores of an {processor}, with Python {platform.python_version()}, {packages}."


def _replace_block(path, lines):
    before, start, end, after = re.split(
        r"(<!-- measured -->\n).*(<!-- /measured -->)", path.read_text(), flags=re.DOTALL
    )
    path.write_text(before + start + "\n".join(lines) + "\n" + end + after)


def _draw(results):
    import matplotlib
    from matplotlib.figure import Figure

    shown = {
        f"{label} ({peer})": ratio(results[name])
        for name, (label, peer) in HEADLINES.items()
        if name in results
    }
    figure = Figure(figsize=(8, 0.3 * len(shown) + 0.8), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(shown), list(shown.values()), color="#c4541d"), fmt=" %.1fx")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.set_xlabel("times faster than the fastest peer (in brackets)")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def write():
    results, lines = load(), [_machine()]
    for suite, title in SUITES.items():
        rows = [_row(result) for name, result in results.items() if name.startswith(f"{suite}/")]
        head = ["| Job | Stoker | Fastest peer | Ratio | Target | Reading the bytes |", "|---" * 6 + "|"]
        lines += ["", f"### {title}", "", *head, *rows] if rows else []
    _replace_block(PAGE, lines)
    _draw(results)
