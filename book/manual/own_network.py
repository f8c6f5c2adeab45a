from torch import nn

import medlib


def network(classes):
    layers = nn.Conv2d(3, 16, 5, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 64, 3, 2)
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def focal(logits, targets):
    error = nn.functional.cross_entropy(logits, targets, reduction="none")
    return error * (1 - (-error).exp()) ** 2


data = medlib.load("my/malaria", image_size=48)
print(medlib.fit(data, network=network, loss=focal).evaluate(data)["balanced_accuracy"])
