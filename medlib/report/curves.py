"""The grid experiment's line figures, under the name that the manual gives them."""

from medlib.grid.curves import *  # noqa: F403
