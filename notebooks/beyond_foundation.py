# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Pooling on a foundation model
#
# The first paper trains all of a small network. The second freezes a large one and trains very
# little. Does pooling still matter when the features are already good, and does a frozen model still
# learn the shortcut from domain to class?
#
# This page runs the first paper's grid with the second paper's models. A linear head computes
#
# $$z = W f(x) + b$$
#
# on a frozen DINOv2 $f$. Each image's $f(x)$ is computed once, so a training takes a fraction of a
# second, and the paper's whole grid fits on a laptop.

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
models = None  # such as multi-domain, specialized, multi-domain-corrected
ood_levels = None  # percentages of the held-out cell to remove
sampling_percents = None  # percentages of the training data to use
cells = None  # [[label, domain], ...] to hold out in turn, or all
only_domains = None  # a list of the domains to keep
medical_backbone = None  # None is BiomedCLIP
side_backbone = None  # sidetune's CNN; None is ResNet-18
method_options = None  # such as {gmoe: {fusion: block, gate: input}}
methods = None  # None is linear
seeds = None
epochs = None
image_size = None
batch_size = None
learning_rates = None  # with several, validation chooses
backbone = None  # the general ViT: a name, a folder or a file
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

study = studies.BeyondFoundation(**parameters())
page = Page(study)

# %%
page.design()

# %% tags=["hide-output"]
source("medlib.studies.beyond", "BeyondFoundation")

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
# ## The paper's figures, on frozen features
#
# These are Figures 7 and 8 again, for the first of `methods`.

# %%
page.figure("auc_by_level", curves.auc_by_level(results))
page.figure("differences", curves.differences(results))
page.show(results.summary())

# %% [markdown]
# A specialist scores 0 at level 100 by construction, so judge the pooled head against chance.

# %%
page.figure("trade_off", remedies.trade_off(results))
page.figure("held_out_recall", figures.held_out_recall(results))
page.table("recall_by_class", remedies.by_class(results))

# %% [markdown]
# Choose another amount of data, or another level:

# %% tags=["hide-output"]
page.show(explorers.grid(results))

# %% [markdown]
# ## Adapters
#
# An adapter changes the features, so nothing can be cached, and a training costs hundreds of times
# more. The book runs them at one sampling percentage, two levels and a few cells.

# %%
page.beside("beyond_foundation-adapters", remedies.trade_off, remedies.gains)

# %% [markdown]
# ## Organs across modalities
#
# A small ResNet [barely learns VQA-Med](imageclef.ipynb). Here is the same grid on frozen features.

# %%
page.beside("beyond_foundation-vqamed", curves.auc_by_level, remedies.gains, remedies.by_class)

# %% [markdown]
# ## What it means
#
# In the book's run on brain MRI, good frozen features leave pooling nothing to add in distribution:
# averaged over the samplings, the two linear heads tie. Pooling clearly pays once a cell has lost 85%
# of its images. With the cell gone, the pooled head's mean is above chance only because of *no
# tumour*, whose images were acquired differently. The tumours together are below chance: frozen
# features carry the shortcut too. [The study of unlabelled images](beyond_unlabelled.ipynb) starts
# from a higher recall, with another head, which reads more of the ViT's features.
#
# On VQA-Med the pooled head recalls a missing organ about as often as chance would. Many of its test
# cells have only a few images, so the intervals are too wide to rank the two heads in distribution.
#
# In the much smaller run, on three tumour cells and one seed, neither an adapter nor GMoE recovers
# more of a missing cell than a linear head.

# %% [markdown]
# ## Run it at the paper's scale
#
# ```bash
# papermill notebooks/beyond_foundation.py result.ipynb --log-output \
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
