"""Widgets that choose among figures drawn beforehand, and so need no running kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ipywidgets

from medlib.report import comparisons, grids
from medlib.report.grid_results import GridResults
from medlib.report.style import Plot, image_tag, short
from medlib.report.task_results import TaskResults

DPI, MOST_AMOUNTS = 110, 5


@dataclass(frozen=True)
class Explorer:
    """`choices[label]` maps each option's name to the argument that `draw` gets for it."""

    draw: Callable[..., Plot | None]
    choices: Mapping[str, Mapping[str, Any]]

    def widget(self) -> ipywidgets.Widget:
        menus = [
            ipywidgets.Dropdown(
                options=list(options), description=label, layout={"max_width": "95%"}
            )
            for label, options in self.choices.items()
        ]
        return ipywidgets.VBox([*menus, self._stack(menus, [])])

    def _stack(self, menus: Sequence[ipywidgets.Dropdown], chosen: list) -> ipywidgets.Widget:
        if not menus:
            return _picture(self.draw(*chosen))
        menu, options = menus[0], self.choices[menus[0].description].values()
        children = [self._stack(menus[1:], [*chosen, option]) for option in options]
        stack = ipywidgets.Stack(children, selected_index=menu.index)
        ipywidgets.jsdlink((menu, "index"), (stack, "selected_index"))
        return stack


def grid(results: GridResults) -> Explorer:
    """Each cell's recall, by the amount of data and the OOD level."""
    amounts = grids.amounts_of(results)
    names = list(amounts)[::-1][:: -(-len(amounts) // MOST_AMOUNTS)][::-1]
    levels = {f"{level:g}": level for level in results.scores.ood_level.unique()[::-1]}
    choices = {"Data": {name: amounts[name] for name in names}, "OOD level": levels}
    return Explorer(partial(grids.held_out_recall, results), choices)


def methods(results: TaskResults) -> Explorer | None:
    tasks = {task: task for task in results.means.task}
    return (
        Explorer(partial(comparisons.scores, results), {"Task": tasks}) if len(tasks) > 1 else None
    )


def gates(results: TaskResults) -> Explorer | None:
    models = {short(name, 90): name for name in comparisons.gated_models(results).unique()}
    return Explorer(partial(comparisons.gates, results), {"Model": models}) if models else None


def _picture(plot: Plot | None) -> ipywidgets.HTML:
    markup = image_tag(plot.png(DPI), plot.caption) if plot else "There is nothing to draw."
    return ipywidgets.HTML(markup)
