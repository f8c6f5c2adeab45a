"""One class for each notebook. Each takes that notebook's parameters as keywords."""

from medlib.studies.beyond import BeyondFairSpecialists, BeyondShortcut
from medlib.studies.checks import BeyondChecks
from medlib.studies.foundation import BeyondFoundation
from medlib.studies.imageclef import ImageCLEF
from medlib.studies.medmnist import MedMNISTResampling, MedMNISTViews
from medlib.studies.medvtab import GMoE, MedVTABTables, PromptScaling
from medlib.studies.patient_shift import PatientShift
from medlib.studies.polymnist import PolyMNIST, PolyMNISTControl
from medlib.studies.study import Study
from medlib.studies.your_grid import YourGrid
from medlib.studies.your_task import YourTask

__all__ = [
    "BeyondChecks",
    "BeyondFairSpecialists",
    "BeyondFoundation",
    "BeyondShortcut",
    "GMoE",
    "ImageCLEF",
    "MedMNISTResampling",
    "MedMNISTViews",
    "MedVTABTables",
    "PatientShift",
    "PolyMNIST",
    "PolyMNISTControl",
    "PromptScaling",
    "YourGrid",
    "YourTask",
]

STUDIES: dict[str, type[Study]] = {globals()[name].name: globals()[name] for name in __all__}
