"""One look for every figure."""

import base64
import io
from typing import Any

import matplotlib.pyplot as plt
import seaborn as sns
import torch
from matplotlib.text import Text
from PIL import Image, PngImagePlugin

from pbnn_core.report._outputs import show

_METHODS = {
    "#000000": ["truth", "R*"],
    "#333333": ["data"],
    "#7f7f7f": ["NN", "RLOO", "whole", "plain", "Sliced", "learned by the ELBO"],
    "#882255": ["Straight-through", "NN ensemble"],
    "#d55e00": ["BNN", "sampled", "RODEO", "coupled", "auto", "learned"],
    "#0072b2": ["10%", "Double CV", "to_go", "averaged", "SSGE", "random"],
    "#009e73": [
        "25%",
        "Laplace",
        "Pathwise",
        "Gumbel-Softmax",
        "copies",
        "Tikhonov",
        "fBNN",
        "magnitude",
    ],
    "#cc79a7": ["50%", "RELAX", "Pyro", "ν-method", "Linear", "MINE", "last layer"],
    "#8c3d00": ["BNN ensemble", "REINFORCE", "Denoising"],
    "#e69f00": ["HMC", "DisARM", "ARMS", "Stein", "GP"],
    "#56b4e9": ["Double CV, mean-field", "REBAR", "ReinMax", "Landweber", "biases"],
    "#555555": ["Gaussian"],
}
#: Each method's colour throughout the book, from the colour-blind-safe palette of Okabe and Ito.
COLORS = {method: color for color, methods in _METHODS.items() for method in methods}


def figure(rows: int = 1, columns: int = 1, *, height: float = 2.8, **options: Any) -> Any:
    """``plt.subplots`` in the book's style, as wide as its text and ``height`` inches tall.

    Example:
        >>> fig, axes = figure(2, 3, height=4)
        >>> axes.shape
        (2, 3)
        >>> plt.close(fig)
    """
    sns.set_theme("paper", "ticks", "colorblind", font="DejaVu Sans", font_scale=1.2)
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    plt.rcParams.update({"legend.frameon": False})
    return plt.subplots(rows, columns, figsize=(6.4, height), layout="constrained", **options)


def band(ax: Any, x: Any, mean: Any, lower: Any, upper: Any, method: str, **line: Any) -> None:
    """Draw a curve and its interval in the colour of ``method``; each has one value an ``x``.

    Example:
        >>> fig, ax = figure()
        >>> band(ax, [0, 1], mean=[2, 3], lower=[1, 2], upper=[3, 4], method="BNN")
        >>> ax.lines[0].get_color() == COLORS["BNN"]
        True
        >>> plt.close(fig)
    """
    x, mean, lower, upper = (torch.as_tensor(v).cpu().flatten() for v in (x, mean, lower, upper))
    ax.fill_between(x, lower, upper, color=COLORS[method], alpha=0.28, linewidth=0)
    ax.plot(x, mean, color=COLORS[method], **{"label": method, "linewidth": 1.3, **line})


def glue_figure(name: str, figure: Any) -> None:
    """Show a figure, store it for the page as a PNG of 256 colours on white, and close it.

    Example:
        >>> fig, ax = plt.subplots()
        >>> glue_figure("empty", fig)
        >>> plt.fignum_exists(fig.number)
        False
    """
    drawn, packed = io.BytesIO(), io.BytesIO()
    figure.savefig(
        drawn, format="png", dpi=150, facecolor="white", pil_kwargs={"compress_level": 0}
    )
    plt.close(figure)
    image = Image.open(drawn).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    notes = PngImagePlugin.PngInfo()  # by which the site's tests tell whether a phone can show it
    sizes = [t.get_fontsize() for t in figure.findobj(Text) if t.get_visible() and t.get_text()]
    notes.add_text("smallest type in pixels", f"{min(sizes, default=torch.inf) * 150 / 72:.1f}")
    image.save(packed, "png", optimize=True, pnginfo=notes)
    png = {"image/png": base64.b64encode(packed.getvalue()).decode()}
    show(png, name, png | {"text/plain": name})
