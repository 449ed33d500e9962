"""Plots of the latents' measures. Nothing else needs Matplotlib."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from sgm.errors import UserError
from sgm.io.files import PathLike, atomic_output
from sgm.metrics.latent_measures import LATENT_METRICS, NOISE_LEVELS, LatentMeasures

_BARS = ("effective_rank", "local_correlation", "equivariance_error")


def check_can_plot() -> None:
    """Raise a `UserError` if Matplotlib is missing."""
    if find_spec("matplotlib") is None:
        raise UserError("The latents' plots need Matplotlib. Run `pip install matplotlib`.")


def plot_path(table: PathLike) -> Path:
    """Where the plots of a table go: `scores.md` gets `scores.latents.png`."""
    path = Path(table)
    return path.with_name(f"{path.stem[:100]}.latents.png")


def plot_latents(models: Mapping[str, LatentMeasures], path: PathLike) -> None:
    """Write one PNG that plots the measures of these models, by name. Call it on one rank."""
    check_can_plot()
    from matplotlib.figure import Figure  # unlike pyplot, it needs no display and keeps no state
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(12, 7), layout="constrained")
    (power, variance, noise), bars = figure.subplots(2, 3)
    power.set(title="Spectrum", xlabel="Cycles per latent position", ylabel="Power (white noise: 1)")
    variance.set(title="Channel variance", xlabel="Principal axis", ylabel="Share")
    variance.xaxis.set_major_locator(MaxNLocator(integer=True))
    noise.set(title="Under noise", xlabel="Noise / the latent's deviation", ylabel="PSNR lost (dB)")
    for axes, key in zip(bars, _BARS, strict=True):
        axes.set(title=LATENT_METRICS[key][0], xticks=[])

    for row, measures in enumerate(models.values()):
        style = {"color": f"C{row}", "marker": "."}
        bands = {x: y for x, y in zip(measures.frequencies, measures.spectrum, strict=True) if y}
        power.semilogy(list(bands), list(bands.values()), **style)
        variance.plot(range(1, len(measures.variance_shares) + 1), measures.variance_shares, **style)
        noise.plot([0, *NOISE_LEVELS.values()], [0, *(measures.scores[key] for key in NOISE_LEVELS)], **style)
        for axes, key in zip(bars, _BARS, strict=True):
            if key in measures.scores:
                bar = axes.bar(row, measures.scores[key], color=style["color"])
                axes.bar_label(bar, fmt=f"%.{LATENT_METRICS[key][1]}f")

    # A file's name may be no valid text, and a dollar would start a formula.
    names = [name.encode(errors="backslashreplace").decode().replace("$", r"\$") for name in models]
    figure.legend(noise.lines, names, loc="outside lower center", ncols=min(len(names), 3))
    with atomic_output(path) as partial:
        figure.savefig(partial, format="png", dpi=100)
