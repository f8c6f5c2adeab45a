"""Methods that train some of the backbone's own weights."""

from timm.layers import DropPath
from torch import Tensor

from medlib.models.networks import Networks
from medlib.models.tower import Adapted


class Full(Adapted):
    def __init__(self, networks: Networks, class_count: int, drop_path: float) -> None:
        super().__init__(networks, class_count)
        self.tower.requires_grad_(True)
        for index, block in enumerate(self.tower.network.blocks):
            rate = drop_path * index / max(self.tower.depth - 1, 1)
            block.drop_path1, block.drop_path2 = DropPath(rate), DropPath(rate)


class Partial1(Adapted):
    """The last block and the final norm."""

    has_prefix = True

    def __init__(self, networks: Networks, class_count: int) -> None:
        super().__init__(networks, class_count)
        network = self.tower.network
        for part in network.blocks[-1], network.norm, network.fc_norm:
            part.requires_grad_(True)

    def prefix(self, images: Tensor) -> Tensor:
        return self.tower.through(self.tower.embed(images), range(self.tower.depth - 1))

    def from_prefix(self, features: Tensor) -> Tensor:
        return self.head(self.tower.pool(self.tower.block(self.tower.depth - 1, features)))


class Bias(Adapted):
    def __init__(self, networks: Networks, class_count: int) -> None:
        super().__init__(networks, class_count)
        for name, weight in self.tower.named_parameters():
            weight.requires_grad_(name.endswith(".bias"))
