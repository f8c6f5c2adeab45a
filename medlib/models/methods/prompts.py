"""Visual prompts: VPT (Jia et al., 2022), GaPT (Yoo et al., 2023) and LSPT (Mo et al., 2024)."""

import torch
from torch import Tensor, nn

from medlib.models.networks import Networks
from medlib.models.tower import Adapted


class Prompted(Adapted):
    """`prompts` is (blocks that get their own, length, width). They follow the leading tokens."""

    deep = False

    def __init__(self, networks: Networks, class_count: int, length: int) -> None:
        super().__init__(networks, class_count)
        tower, self.length = self.tower, length
        bound = (6 / (3 * tower.patch**2 + tower.width)) ** 0.5
        shape = tower.depth if self.deep else 1, length, tower.width
        self.prompts = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.span = slice(tower.leading, tower.leading + length)

    def embed(self, images: Tensor) -> Tensor:
        tokens, at = self.tower.embed(images), self.tower.leading
        prompts = self.prompts[0].expand(tokens.size(0), -1, -1)
        return torch.cat([tokens[:, :at], prompts, tokens[:, at:]], dim=1)

    def with_prompts(self, tokens: Tensor, prompts: Tensor) -> Tensor:
        return torch.cat([tokens[:, : self.span.start], prompts, tokens[:, self.span.stop :]], 1)


class Shallow(Prompted):
    def features(self, images: Tensor) -> Tensor:
        tokens = self.tower.through(self.embed(images), range(self.tower.depth))
        return self.tower.pool(tokens, self.length)


class Deep(Prompted):
    """Each block's prompt outputs would be overwritten, so they are never computed."""

    deep = True

    def features(self, images: Tensor) -> Tensor:
        tokens = self.tower.embed(images)
        for index, prompts in enumerate(self.prompts):
            tokens = self.tower.block(index, tokens, prompts)
        return self.tower.pool(tokens)


class Gated(Prompted):
    """Shallow prompts that may bypass each block, and a learned attention temperature."""

    def __init__(self, networks: Networks, class_count: int, length: int) -> None:
        super().__init__(networks, class_count, length)
        self.gates = nn.Parameter(torch.full((self.tower.depth - 1,), -5.0))
        self.temperatures = nn.Parameter(torch.ones(self.tower.depth))

    def features(self, images: Tensor) -> Tensor:
        tokens = self.embed(images)
        for index, temperature in enumerate(self.temperatures.clamp(0.01, 10.0)):
            before = tokens[:, self.span]
            tokens = self.tower.block(index, tokens, temperature=temperature)
            if index < len(self.gates):
                prompts = before.lerp(tokens[:, self.span], self.gates[index].sigmoid())
                tokens = self.with_prompts(tokens, prompts)
        return self.tower.pool(tokens, self.length)


class LongTerm(Prompted):
    """A reconstruction of LSPT from descriptions of it. No code of its authors was found.

    Spatial coding adds the mean patch to the prompts' outputs. Temporal coding passes those, with
    the next block's prompts, through one LSTM cell that runs over depth; without it the two are
    added. With neither coding this is VPT-Deep.
    """

    deep = True

    def __init__(self, networks: Networks, class_count: int, length: int, coding: str) -> None:
        super().__init__(networks, class_count, length)
        width, self.spatial = self.tower.width, coding in ("both", "spatial")
        self.lstm = nn.LSTMCell(width, width) if coding in ("both", "temporal") else None

    def features(self, images: Tensor) -> Tensor:
        tokens = self.tower.block(0, self.embed(images))
        cell = tokens.new_zeros(tokens.size(0) * self.length, self.tower.width)
        for index in range(1, self.tower.depth):
            prompts, past = self.prompts[index].expand(tokens.size(0), -1, -1), tokens[:, self.span]
            if self.spatial:
                past = past + tokens[:, self.span.stop :].mean(dim=1, keepdim=True)
            if self.lstm:
                hidden, cell = self.lstm(prompts.flatten(0, 1), (past.flatten(0, 1), cell))
                prompts = hidden.view_as(past)
            elif self.spatial:
                prompts = prompts + past
            tokens = self.tower.block(index, self.with_prompts(tokens, prompts))
        return self.tower.pool(tokens, self.length)
