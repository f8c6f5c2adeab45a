"""The multi-domain paper's MedMNIST study on the user's own images."""

from medlib.data import polymnist
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.studies.grid import GridStudy
from medlib.studies.parameters import GridParameters


class YourGrid(GridStudy[GridParameters]):
    name = "your_grid"
    parameter_type = GridParameters

    def own_dataset(self, cache: PixelCache) -> Manifest:
        return polymnist.built_in(cache)
