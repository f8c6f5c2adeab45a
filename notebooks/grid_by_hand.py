# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A grid by hand
#
# Every study in this part of the book is one experiment, which fits in a page of NumPy. Here it is on
# tiny images, with a model that trains in a blink.
#
# ## Classes by domains
#
# The *classes* are three of scikit-learn's 8 × 8 handwritten digits. We invent three *domains*, as if
# from three scanners, two of which leave a bright edge.

# %%
import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from medlib.report.style import Plot, panels, picture

digits, random = load_digits(), np.random.default_rng(0)
is_kept = np.isin(digits.target, [3, 5, 8])
rows = pd.DataFrame({"label": digits.target[is_kept]})
rows["domain"] = random.choice(["A", "B", "C"], len(rows))
rows["is_test"] = random.random(len(rows)) < 0.4
images = digits.images[is_kept] / 16
images[rows.domain == "B", :, 0] = 1
images[rows.domain == "C", :, -1] = 1

# %% [markdown]
# One class in one domain is a *cell*. This grid has nine.

# %%
figure, axes = panels("One image of each cell", 3, 3, height=0.9, width=3.6)
for axis, ((label, domain), cell) in zip(axes.flat, rows.groupby(["label", "domain"]), strict=True):
    picture(axis, 0.8 * images[cell.index[0], :, :, None])  # a white edge would vanish in the page
    axis.set_title(f"{label} in {domain}", size=8)
Plot(figure, "Three digits, each as the three scanners show it.")

# %% [markdown]
# ## Hold one cell out
#
# The *level* is the percentage of one cell that is removed from training. The test images stay.


# %%
def training_rows(label: int, domain: str, level: int) -> pd.DataFrame:
    train = rows[~rows.is_test]
    cell = train[(train.label == label) & (train.domain == domain)]
    return train.drop(cell.index[: round(len(cell) * level / 100)])


thinned = training_rows(8, "B", level=85)
pd.crosstab(thinned.label, thinned.domain)

# %% [markdown]
# ## Train two ways, and score each cell
#
# A *pooled* model trains on all the columns. A *specialist* trains on one, and answers for that one.


# %%
def answers(train: pd.DataFrame, test: pd.DataFrame) -> pd.Series:
    model = LogisticRegression().fit(images[train.index].reshape(-1, 64), train.label)
    return pd.Series(model.predict(images[test.index].reshape(-1, 64)), test.index)


def recalls(train: pd.DataFrame, model: str) -> pd.Series:
    test = rows[rows.is_test]
    if model == "pooled":
        called = answers(train, test)
    else:
        called = pd.concat(
            answers(train[train.domain == d], own) for d, own in test.groupby("domain")
        )
    return (called[test.index] == test.label).groupby([test.label, test.domain]).mean()


recalls(thinned, "pooled").unstack().round(2)

# %% [markdown]
# ## Every cell in turn
#
# The held-out cell's recall is the *OOD accuracy*, for out of distribution, and the mean of the other
# cells' is the *ID accuracy*. Expect the specialists' OOD accuracy to reach zero at level 100: they
# cannot name a class that they have never seen.

# %%
trials = [
    {"model": model, "level": level, "OOD": scores[cell], "ID": scores.drop(cell).mean()}
    for level in (0, 85, 95, 100)
    for cell in rows.groupby(["label", "domain"]).groups
    for model in ("pooled", "specialists")
    for scores in [recalls(training_rows(*cell, level), model)]
]
means = pd.DataFrame(trials).groupby(["level", "model"]).mean().unstack()
(100 * means).round().T

# %% [markdown]
# The pooled model keeps more of the thinned cell, since it has met that digit in other domains.
# But it too loses recall, because it can learn from the edge that the digit never occurs there.

# %%
assert means.OOD.specialists[100] == 0
assert means.OOD.specialists[95] < means.OOD.pooled[95]
assert means.OOD.pooled[100] < means.OOD.pooled[0] - 0.1

# %% [markdown]
# The chapters that follow do just this, with a ResNet for the model, several seeds, and intervals.
