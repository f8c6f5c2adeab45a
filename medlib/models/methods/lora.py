"""LoRA (Hu et al., 2022) on each block's query, key and value matrix, through PEFT."""

from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor

from medlib.models.networks import Networks
from medlib.models.tower import Adapted, Tower


class LoRATower(Tower):
    def stock_state(self) -> dict[str, Tensor]:
        """With the updates merged in, so that the saved backbone is a plain ViT."""
        state = {
            name.replace(".base_layer", ""): value
            for name, value in super().stock_state().items()
            if ".lora_" not in name
        }
        for name, module in self.network.named_modules():
            if isinstance(module, LoraLayer):
                update = module.get_delta_weight("default").detach()  # type: ignore[attr-defined]
                state[f"{name}.weight"] = state[f"{name}.weight"] + update
        return state


class LoRA(Adapted):
    tower_type = LoRATower

    def __init__(self, networks: Networks, class_count: int, rank: int) -> None:
        super().__init__(networks, class_count)
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=["qkv"])
        inject_adapter_in_model(config, self.tower.network)
