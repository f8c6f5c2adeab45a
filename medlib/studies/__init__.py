"""One class for each notebook. Each takes that notebook's parameters as keywords."""

from medlib.studies.imageclef import ImageCLEF
from medlib.studies.medmnist import MedMNISTResampling, MedMNISTViews
from medlib.studies.medvtab import GMoE, MedVTABTables, PromptScaling
from medlib.studies.patient_shift import PatientShift
from medlib.studies.polymnist import PolyMNIST, PolyMNISTControl
from medlib.studies.your_grid import YourGrid
from medlib.studies.your_task import YourTask

__all__ = [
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
