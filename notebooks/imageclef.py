# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Organs across imaging modalities
#
# A pelvis on an X-ray and a pelvis on CT have little in common but anatomy. Is that enough for one
# modality to help another?
#
# This is the last experiment of *Multi-domain improves out-of-distribution and data-limited
# scenarios for medical image analysis*
# ([Ozkan and Boix, 2023](https://arxiv.org/abs/2310.06737)), on figures from medical articles: nine organs in six
# modalities from the ImageCLEFmedical Caption challenge. That dataset needs registration, so
# `data` must name your copy of it, or another table of organs and modalities.

# %% [markdown]
# ## The method
#
# The grid is now organs by modalities. With $r_c$ the recall of cell $c$ and $h$ the held-out cell,
#
# $$\begin{aligned} \text{OOD accuracy} &= r_h, \\
# \text{ID accuracy} &= \operatorname*{mean}_{c \ne h} r_c, \end{aligned}$$
#
# over the cells that have test images.

# %% [markdown]
# ## The design
#
# A preset fills in the parameters that are left unset. These are the ones in force.

# %% tags=["parameters", "hide-input"]
# Parameters
preset = "quick"  # quick, laptop or paper. It fills in whatever is left as None
data = None  # a folder with the 2022 or 2023 release or ROCOv2, or a table
organs = None  # names or concept IDs, or a mapping from names to IDs; None is the paper's nine
modalities = None  # likewise; None is the paper's six
path_column = None
label_column = None
domain_column = None
patient_column = None
models = None  # such as multi-domain, specialized, multi-domain-corrected
ood_levels = None  # percentages of the held-out cell to remove
sampling_percents = None  # percentages of the training data to use
cells = None  # [[organ, modality], ...] to hold out in turn, or all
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

study = studies.ImageCLEF(**parameters())
page = Page(study)

# %%
page.design()

# %% tags=["hide-output"]
source("medlib.studies.organs", "ImageCLEF")

# %% [markdown]
# ## The data (Figures 1c and 2d)
#
# In ImageCLEFmedical, labels come from the medical concepts in each figure's caption, and an image
# is kept when they name exactly one organ and one modality. The grid is ragged, because most
# organs are imaged in only a few ways.

# %%
page.dataset()
page.examples("figure_1c")
page.figure("figure_2d", figures.counts(study.manifest))

# %% [markdown]
# ## The plan and its cost
#
# The **sampling percentage** thins all cells, and the **OOD level** then removes that share of one
# held-out cell. Images are cropped to their central square, and shifted by up to a tenth in
# training. A cell with no test image has no score, and a modality with under two training images
# has no specialist. Both are listed, and neither counts as a zero.

# %%
page.plan()

# %% tags=["remove-stderr"]
results = study.run(allow_failures=True)
page.trainings(results)

# %% [markdown]
# ## Can other modalities teach a missing organ? (Figure 10)
#
# The paper finds the multi-domain model about 10 points ahead, on the held-out cell (**OOD**) and
# on the others (**ID**), at every level. A cell with one test image weighs as much as one with
# hundreds, so expect noisy scores.

# %%
page.figure("figure_10", curves.auc_by_level(results))
page.show(results.summary())
page.figure("held_out_recall", figures.held_out_recall(results))
page.table("recall_by_class", remedies.by_class(results))

# %% [markdown]
# Choose another amount of data, or another level:

# %% tags=["hide-output"]
page.show(explorers.grid(results))

# %% [markdown]
# ## Does the lead depend on the amount of data? (Figures 11 and C.1)

# %%
page.figure("figure_11", curves.differences(results))
page.figure("figure_c1", curves.accuracy_by_amount(results))

# %% [markdown]
# ## What it means
#
# The book's run trains on under a thousand images at 32 px. Both models are weak on them, and still
# improve with each step up in data. On average pooling is a few points ahead at every level, but half
# of the cells have under five test images, so no interval tells its lead from none, or from the
# paper's ten.
#
# The pooled model's mean recall of an organ that a modality never showed is under chance. Read this
# as a small trial of the method, not as a test of the paper's result at 224 px.
# [Frozen features](beyond_foundation.ipynb) learn these images better.

# %% [markdown]
# ## Verdicts

# %%
page.verdicts(results)

# %% [markdown]
# ## Departures from the paper
#
# - The shift is a tenth of the image, as the paper says. Its code shifts by up to 24 source pixels.
# - Both models are averaged over the same cells: those that have a test image and a specialist.
# - The `quick` and `laptop` presets have 32 px images and 10 epochs, where the paper has 224 px and 25.

# %% [markdown]
# ## Run it at the paper's scale
#
# ```bash
# papermill notebooks/imageclef.py result.ipynb --log-output \
#   -p preset paper -p data my/imageclef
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
