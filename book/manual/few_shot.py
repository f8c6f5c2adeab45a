import numpy as np

from medlib.experiment.parameters import Ascending, Count
from medlib.grid.plan import Amount
from medlib.grid.study import GRID_PRESETS, GridStudy


class FewShot(GridStudy):
    name = "few_shot"
    presets = GRID_PRESETS.changed(
        every={"ood_levels": [0, 100]},
        scaled={"shots": [2, 8]},
        paper={"shots": [1, 2, 4, 8, 16, 32]},
    )

    shots: Ascending[Count]

    def amounts(self) -> list[Amount]:
        counts = self.manifest.counts
        return [
            Amount(
                series="few",
                x=shots,
                x_label="Images in a cell",
                columns={"shots": shots},
                train=np.minimum(counts["train"], shots),
                validation=np.minimum(counts["validation"], shots),
            )
            for shots in self.shots
        ]
