"""The multi-domain paper's study of organs across imaging modalities."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator

from medlib.data import imageclef
from medlib.data.manifest import Manifest
from medlib.data.pixels import PixelCache
from medlib.data.sources import Source
from medlib.errors import InputError
from medlib.spec import Preprocessing, Recipe
from medlib.studies.grid import GridStudy, grid_presets
from medlib.studies.parameters import GridParameters, as_list


def _as_concepts(value: Any) -> Any:
    """A list of names, or a mapping from each name to its concept IDs."""
    value = as_list(value)
    if isinstance(value, list | tuple) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]
    if isinstance(value, dict):
        return {name: as_list(cuis) for name, cuis in value.items()}
    return {str(name): [] for name in value} if isinstance(value, list | tuple) else value


Concepts = Annotated[dict[str, list[str]], BeforeValidator(_as_concepts)]


class ImageCLEFParameters(GridParameters):
    organs: Concepts | None = None
    modalities: Concepts | None = None


class ImageCLEF(GridStudy[ImageCLEFParameters]):
    """Figures 10, 11 and C.1."""

    name = "imageclef"
    parameter_type = ImageCLEFParameters
    paper_dataset = "ImageCLEFmedical"
    usual_headers = "organ", "modality"
    recipe = Recipe(
        Preprocessing(224, "crop", scale_by_maximum=False),
        shift_fraction=0.1,
        learning_rate=5e-4,
        weight_decay=1e-5,
    )
    presets = grid_presets(scaled={"image_size": 32, "epochs": 10})

    def source(self) -> Source:
        return replace(
            super().source(),
            labels=self.parameters.organs,
            domains=self.parameters.modalities or super().source().domains,
            advice=imageclef.HOW_TO_GET,
        )

    def own_dataset(self, cache: PixelCache) -> Manifest:
        raise InputError(f"data is not set.\n{imageclef.HOW_TO_GET}")
