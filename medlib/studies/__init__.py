"""One class for each notebook. Each takes that notebook's parameters as keywords."""

from medlib.studies.medmnist import MedMNISTResampling, MedMNISTViews
from medlib.studies.your_grid import YourGrid

__all__ = ["MedMNISTResampling", "MedMNISTViews", "YourGrid"]
