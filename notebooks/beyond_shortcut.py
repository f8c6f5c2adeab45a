# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Undoing the shortcut
#
# Take every glioma out of the sagittal view, and train one model on all views. It has seen gliomas,
# and it has seen sagittal slices, yet it rarely names a sagittal glioma. It has learned something
# true of its training set: *in this view, that class never occurs*. Can we stop it learning that?
#
# ## The method
#
# Give the model the fact for free, so that it has no reason to learn it. During training and
# validation only, add to the logit $z_y$ of each class how common that class is in the image's
# domain $d$, counted on the training rows:
#
# $$\begin{aligned} \tilde z &= z + \tau \log \hat p(\cdot \mid d) \\
# \mathcal{L} &= \text{cross-entropy}(\tilde z, y) + \lambda \operatorname{Var}(z) \end{aligned}$$
#
# At test time the offset is dropped, so the model needs no domain label. The first term is Menon et
# al.'s logit adjustment, with a prior for each domain and a *strength* $\tau$. It leaves the logit
# of a missing class free to drift. The second term *anchors* it, by penalising the variance of the
# logits over classes, after Pezeshki et al.'s spectral decoupling. Any grid study takes this model as
# `multi-domain-corrected`.

# %% [markdown]
# ## The design
#
# A preset fills in the parameters that are left unset. These are the ones in force.

# %% tags=["parameters", "hide-input"]
# Parameters
preset = "quick"  # quick, laptop or paper. It fills in whatever is left as None
data = None  # a table with path, label and domain; None is the built-in example
path_column = None
label_column = None
domain_column = None
patient_column = None
models = None  # multi-domain, multi-domain-corrected, or the variants below
ood_levels = None  # percentages of the held-out cell to remove
sampling_percents = None  # percentages of the training data to use
cells = None  # [[label, domain], ...] to hold out in turn, or all
only_domains = None  # a list of the domains to keep
development = None  # score on a split cut from training, and never on test
seeds = None
epochs = None
image_size = None
batch_size = None
learning_rates = None  # with several, validation chooses
backbone = None  # a timm model, or a folder that holds one
window = None  # for CT: lung, mediastinum, abdomen, liver, brain or bone
views = None  # for volumes: from axial, coronal and sagittal
slices = None  # of each view of a volume
leaks = None  # drop or keep
device = None  # auto, cpu, cuda or cuda:N
precision = None  # mixed or float32
workers = None  # 0 trains in this process
slurm = None  # sbatch options, such as {partition: gpu, gres: "gpu:1", jobs: 8}
out = None  # folder for figures and tables
store = None  # folder for finished runs and caches
dry_run = False  # show the plan and its cost, and train nothing
recorded = False  # draw the page from the book's tables, with no data

# %%
from medlib import studies
from medlib.book import explorers
from medlib.book.source import source
from medlib.grid import figures, remedies
from medlib.page import Page, parameters

study = studies.BeyondShortcut(**parameters())
page = Page(study)

# %%
page.design()

# %% tags=["hide-output"]
source("medlib.studies.beyond", "BeyondShortcut")

# %% [markdown]
# ## The data

# %%
page.dataset()
page.figure("counts", figures.counts(study.manifest))

# %% [markdown]
# ## The plan and its cost

# %%
page.plan()

# %% tags=["remove-stderr"]
results = study.run(allow_failures=True)
page.trainings(results)

# %% [markdown]
# ## A gain, or only a trade?
#
# Any model can recall more of one class by calling everything that class. So the held-out recall
# stands beside the recall of the domain's other classes, and beside the mean of all of them. Only a
# rise in that mean is a gain.

# %%
page.figure("trade_off", remedies.trade_off(results))
page.table("gains", remedies.gains(results))
page.table("target", remedies.target(results))

# %% [markdown]
# Cells differ far more than models do.

# %%
page.figure("held_out_recall", figures.held_out_recall(results))
page.table("recall_by_class", remedies.by_class(results))

# %% [markdown]
# Choose another amount of data, or another level:

# %% tags=["hide-output"]
page.show(explorers.grid(results))

# %% [markdown]
# ## How the default was chosen
#
# `development` sets the test split aside, and cuts an unthinned one from the training rows. The
# default was chosen there, in a run of medlib 0.1: it had the best whole-domain recall among the variants
# that doubled the held-out recall and lost at most a point at level 0. It has $\tau = 1$, no smoothing
# and $\lambda = 0.01$, so it is `anchored at 0.01`.
# Name these in `models` to compare them yourself:
#
# | Variant | What it does |
# |---|---|
# | `unsmoothed` | The offset alone. A missing class gets a probability of $10^{-12}$ |
# | `smoothed`, `smoothed, half strength` | The prior is mixed with 1% of an even one; $\tau$ is 1 or 0.5 |
# | `anchored at 0.01`, `anchored at 0.03` | The unsmoothed offset, with that $\lambda$ |
# | `anchor alone` | No offset, and $\lambda = 0.03$ |
# | `balanced cells` | Draws equally from every cell: Idrissi et al.'s group reweighting |
# | `group DRO` | That, with more weight on the worst cells: Sagawa et al. |
# | `augmented`, `augmented, corrected` | Turns, zooms and mirrors images, without and with the default |
#
# The [references](references.md) link to those works.
#
# Drawing or weighting cells cannot help a cell that has no images, so expect little of those two.

# %%
page.beside("beyond_shortcut-development", remedies.trade_off, remedies.gains)

# %% [markdown]
# This repeat does not single the default out. No variant meets that rule, and with two seeds none
# clearly helps the whole domain. What does repeat is that the offset is the part that works: every
# variant that has it at full strength adds over 10 points of held-out recall, and none without it adds any.
#
# ## Does it carry over?
#
# The book runs the same default, unchanged, on digits and on organs across modalities.

# %%
exhibits = remedies.trade_off, remedies.target, remedies.by_class
page.beside("beyond_shortcut-polymnist", *exhibits)
page.beside("beyond_shortcut-vqamed", *exhibits)

# %% [markdown]
# ## What it means
#
# On BRISC the correction is a gain and not only a trade: it lifts the missing cell, and the whole view
# a little. But the mean is above chance mostly because of *no tumour*, and the tumours together only reach
# about chance. [Unlabelled images](beyond_unlabelled.ipynb) do far better. The correction falls short
# of our target, which was to double the held-out recall.
#
# The gain does not carry over whole. On digits the pooled model already recalls most of a missing
# cell; the correction adds to that but does not clearly help the domain. On VQA-Med it shows no gain,
# and the mean recall stays under chance. So use it where a cell is missing and matters, and check it
# [on your images](your_grid.ipynb).

# %% [markdown]
# ## Verdicts

# %%
page.verdicts(results)

# %% [markdown]
# ## Run it at the paper's scale
#
# ```bash
# papermill notebooks/beyond_shortcut.py result.ipynb --log-output \
#   -p preset paper -p data my/labels.csv
# ```
#
# Add `-p dry_run true` to see what it costs on your machine.

# %%
page.paper_cost()

# %% tags=["remove-cell"]
# Every table is a DataFrame, for questions of your own.
results.scores.groupby(["model", "ood_level"])[["id_accuracy", "ood_accuracy"]].mean()

# %% tags=["remove-cell"]
page.finish(results)
