"""One bar for each of the ratios that the suites name in `CHARTED`."""

import importlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_WIN, _LOSS = "#2a78b5", "#d1603d"


def _label(row: Mapping[str, Any]) -> str:
    tokens = row.get("tokens") and f"{row['tokens']:,} token{'s' * (row['tokens'] > 1)}"
    return ", ".join(filter(None, (row.get("work"), row.get("recipe"), tokens)))


def panels(results: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, float]]]:
    for suite, rows in results.items():
        if isinstance(rows, list):
            for column, title in getattr(importlib.import_module(f"fusequant.bench.{suite}"), "CHARTED", {}).items():
                if bars := {_label(row): row[column] for row in rows if row[column] is not None}:
                    yield title, bars


def draw(results: Mapping[str, Any], path: Path) -> bool:
    """Whether there was anything to draw."""
    from matplotlib.figure import Figure

    if not (charted := list(panels(results))):
        return False
    heights = [len(bars) + 1 for _, bars in charted]
    figure = Figure((8, 0.8 + 0.24 * (sum(heights) + len(heights))), layout="constrained")
    rows: Any = figure.subplots(len(charted), squeeze=False, height_ratios=heights)
    for (axes,), (title, bars) in zip(rows, charted, strict=True):
        drawn = axes.barh(list(bars), list(bars.values()), color=[_WIN if r >= 1 else _LOSS for r in bars.values()])
        axes.bar_label(drawn, fmt="%.2f×", label_type="center", color="white", fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, loc="left", fontsize=10)
        axes.tick_params(labelsize=8)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"fusequant's speed over the peer's, on {results['gpu'] or 'a CPU'}", fontsize=9)
    figure.savefig(path, dpi=110)
    return True
