# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Organs seen from three views
#
# A CT scan can be sliced axially, coronally or sagittally, and a kidney looks different each way.
# If a model has hardly seen coronal kidneys, do the axial and sagittal ones help?
#
# This is the MedMNIST experiment of *Multi-domain improves out-of-distribution and data-limited
# scenarios for medical image analysis*
# ([Ozkan and Boix, 2023](https://arxiv.org/abs/2310.06737)): 11 organs in 3 views from Organ{A,C,S}MNIST, one
# **specialised** model for each view against one **multi-domain** model for all three.

# %% [markdown]
# ## The method
#
# Classes and views form a grid. One **cell** is held out: a share of its training images, the
# **OOD level**, is removed. A specialist trains on that cell's column, and the pooled model on all.
#
# | | axial | coronal | sagittal |
# |---|---|---|---|
# | kidney | ● | **held out** | ● |
# | liver | ● | ● | ● |
#
# With $r_c$ the recall of cell $c$ on the untouched test set and $h$ the held-out cell,
#
# $$\begin{aligned} \text{OOD accuracy} &= r_h, \\
# \text{ID accuracy} &= \operatorname*{mean}_{c \ne h} r_c. \end{aligned}$$
#
# Each cell is held out in turn, and the scores are averaged.

# %% [markdown]
# ## The design
#
# A preset fills in the parameters that are left unset. These are the ones in force.

# %% tags=["parameters", "hide-input"]
# Parameters
preset = "quick"  # quick, laptop or paper. It fills in whatever is left as None
data = None  # a folder of Organ{A,C,S}MNIST files, or a table; None downloads the files
path_column = None
label_column = None
domain_column = None
patient_column = None
models = None  # such as multi-domain, specialized, multi-domain-corrected
ood_levels = None  # percentages of the held-out cell to remove
sampling_percents = None  # percentages of the training data to use
cells = None  # [[organ, view], ...] to hold out in turn, or all
only_domains = None  # a list of the domains to keep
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
from medlib.grid import curves, figures, remedies
from medlib.page import Page, parameters

study = studies.MedMNISTViews(**parameters())
page = Page(study)

# %%
page.design()

# %% tags=["hide-output"]
source("medlib.studies.organs", "MedMNISTViews")

# %% [markdown]
# ## The data (Figures 1b and 2c)

# %%
page.dataset()
page.examples("figure_1b")
page.figure("figure_2c", figures.counts(study.manifest))

# %% [markdown]
# ## The plan and its cost
#
# The **sampling percentage** thins all cells before one is held out. An *area under the curve* is a
# score's average over those percentages.

# %%
page.plan()

# %% tags=["remove-stderr"]
results = study.run(allow_failures=True)
page.trainings(results)

# %% [markdown]
# ## Can other views teach a missing organ? (Figure 7)
#
# The paper finds ID accuracy flat and alike for both models, and OOD accuracy falling for both,
# with the models parting above level 75. A specialist scores next to nothing at level 100, so judge the
# multi-domain model against chance as well.

# %%
page.figure("figure_7", curves.auc_by_level(results))
page.show(results.summary())
page.figure("held_out_recall", figures.held_out_recall(results))
page.table("recall_by_class", remedies.by_class(results))

# %% [markdown]
# Choose another amount of data, or another level:

# %% tags=["hide-output"]
page.show(explorers.grid(results))

# %% [markdown]
# ## Does more data close the gap? (Figures 8 and B.1)
#
# Lines that fall towards zero say that pooling only makes up for scarce data. Lines that stay high
# say that it supplies something that more images of the same view cannot.

# %%
page.figure("figure_8", curves.differences(results))
page.figure("figure_b1", curves.accuracy_by_amount(results))

# %% [markdown]
# ## View by view (Figures B.2 to B.4)
#
# Views with few images have the most to gain. Here ID accuracy covers the other organs of the
# held-out cell's view only.

# %% tags=["hide-output"]
page.figure("figure_b2", curves.auc_by_level(results, by_view=True))
page.figure("figure_b3", curves.differences(results, by_view=True))
page.figure("figure_b4", curves.accuracy_by_amount(results, by_view=True))

# %% [markdown]
# ## A second grid
#
# In HAM10000 the classes are skin lesions, and the domains the four sources of the photographs.

# %%
page.beside("medmnist_views-ham10000", curves.auc_by_level, remedies.gains, remedies.by_class)

# %% [markdown]
# The pooled model is ahead at every level here too, but this grid decides nothing: each lead in
# the table has zero in its interval. Some cells have a single test image, and each counts as much
# as the largest. Both models are also weak, and recall under half of an average cell.
# With a cell gone, the pooled model recalls about as much of it as a guess would. Moles (`nv`), the
# commonest class, are the only one far above that.

# %% [markdown]
# ## What it means
#
# The book's run is on brain MRI, with tumour types for organs. Pooling is ahead at every level, and
# its lead in distribution is smallest with the most data. So far the paper holds.
#
# But beating a specialist that scores 0 is not transfer. With a cell gone, the pooled model falls
# below chance on it, and almost all that it does recall is *no tumour*. It has learned that a tumour
# type never occurs in that view. [Undoing the shortcut](beyond_shortcut.ipynb) takes this up, and
# [A fair race](beyond_fair_specialists.ipynb) asks how much of the lead is only longer training.

# %% [markdown]
# ## Verdicts

# %%
page.verdicts(results)

# %% [markdown]
# ## Departures from the paper
#
# - Sampling is per cell, so both models see the same images and small samples nest in large ones.
# - ID accuracy covers the same cells for both models. The authors' code averages a specialist over
#   its own view only, which is `id_same_domain` in `scores.csv`.
# - The area under a curve is divided by its span, so that 100 is perfect.

# %% [markdown]
# ## Run it at the paper's scale
#
# ```bash
# papermill notebooks/medmnist_views.py result.ipynb --log-output \
#   -p preset paper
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
