"""Twins side by side, so that a reader can judge them."""

import pandas as pd

from medlib.data.audit import PAIRS_SHOWN
from medlib.data.manifest import Manifest
from medlib.report.style import Plot, panels, picture, short, styled
from medlib.squares import Squares


@styled
def pairs(
    manifests: tuple[Manifest, ...], sides: tuple[pd.DataFrame, pd.DataFrame], caption: str
) -> Plot | None:
    if sides[0].empty:
        return None
    title = " above ".join(dict.fromkeys(manifest.name for manifest in manifests))
    figure, axes = panels(title, 2, PAIRS_SHOWN, 1.05)
    for row, manifest, side in zip(axes, manifests, sides, strict=True):
        pixels = Squares(manifest.pixels)
        for axis, image in zip(row, side.itertuples(), strict=False):
            picture(axis, pixels[image.position] / 255)
            axis.set_title(f"{image.split}\n{short(image.label, 14)}".strip(), size=7)
        for axis in row[len(side) :]:
            axis.set_axis_off()
    return Plot(figure, caption)
