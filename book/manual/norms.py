from medlib.models.networks import Networks
from medlib.models.tower import Adapted


class Norms(Adapted):
    """Trains the ViT's layer norms, and the head that every method has."""

    def __init__(self, networks: Networks, class_count: int) -> None:
        super().__init__(networks, class_count)
        for name, weight in self.tower.named_parameters():
            weight.requires_grad_("norm" in name)
