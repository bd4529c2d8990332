"""Draws the pictures in docs/ from the saved results of `models` and `einsum`."""

import json

import matplotlib.pyplot as plt

from benchmarks.einsum import PEERS, gain
from benchmarks.harness import RESULTS

_RUNTIMES = {
    "inductor": ("torch.compile, frozen", "#c9c9c9"),
    "onnxruntime": ("ONNX Runtime", "#999999"),
    "openvino": ("OpenVINO", "#5e5e5e"),
    "autolayout": ("autolayout.dispatch", "tab:blue"),
}


def models(rows):
    figure, axes = plt.subplots(figsize=(9, 3.2), layout="constrained")
    for at, (key, (label, color)) in enumerate(_RUNTIMES.items()):
        gains = [row["seconds"]["eager"] / row["seconds"][key] for row in rows.values()]
        places = [model + 0.2 * (at - 1.5) for model in range(len(rows))]
        axes.bar(places, gains, 0.2, label=label, color=color)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(
        range(len(rows)), [name.replace("_", "\n", 1).replace("_", " ") for name in rows]
    )
    axes.set(ylabel="speed over eager PyTorch")
    axes.yaxis.set_major_formatter("{x:g}x")
    figure.legend(loc="outside upper center", ncols=len(_RUNTIMES), frameon=False)
    return figure


def einsum(rows):
    rows.sort(key=lambda row: gain(row, ["torch"]))
    figure, axes = plt.subplots(figsize=(8, 10), layout="constrained")
    names = [row["name"].replace("_", " ") for row in rows]
    axes.barh(names, [gain(row, ["torch"]) - 1 for row in rows], left=1, label="over torch.einsum")
    best = [gain(row, PEERS) for row in rows]
    axes.plot(best, names, "k|", markersize=7, label="over the best of torch, opt_einsum, cotengra")
    axes.set(xscale="log", xlabel="speed-up of autolayout.einsum", ylim=(-1, len(rows)))
    ticks = [1, 2, 5, 10, 20, 50, 100, 200]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.grid(axis="x", alpha=0.3)
    axes.legend(loc="lower right")
    return figure


def main():
    plt.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "autolayout"})
    for draw in (models, einsum):
        name = draw.__name__
        if (saved := RESULTS / f"{name}.json").exists():
            figure = draw(json.loads(saved.read_text()))
            figure.savefig(RESULTS.parents[1] / "docs" / f"{name}.svg", metadata={"Date": None})
            figure.savefig(RESULTS / f"{name}.png")


if __name__ == "__main__":
    main()
