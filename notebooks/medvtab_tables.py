# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Ways to adapt a ViT
#
# Fine-tuning a whole vision transformer means storing a whole transformer for each task. How much
# is lost by freezing it, and training only a linear head, small adapters, or *prompts*: a few
# learned tokens that join the image's patches?
#
# These are Tables 1 to 3 of *A Large-scale Medical Visual Task Adaptation Benchmark*
# ([Mo et al., 2024](https://arxiv.org/abs/2404.12876)), or Med-VTAB.

# %% [markdown]
# ## The method
#
# A ViT passes an image's tokens $x$ through a stack of blocks $B_l$, and a linear head reads the
# result. The methods differ in what else they train:
#
# | Family | Each block computes | Trains | Methods |
# |---|---|---|---|
# | Everything | $B_l(x)$ | all of $B_l$ | `full` |
# | The top | $B_l(x)$ | a head, the last block or a CNN beside it | `linear`, `mlp3`, `partial1`, `sidetune` |
# | Inside | $B_l(x)$ | its biases, or a low-rank update | `bias`, `lora` |
# | Adapters | $h + U \sigma(D h)$ with $h = B_l(x)$ | small $D$ and $U$ | `adapter`, `moe`, `gmoe` |
# | Prompts | $B_l([p_l, x])$ | the tokens $p_l$ | `vpt-shallow`, `vpt-deep`, `gapt`, `lspt` |
#
# [The methods in code](methods_in_code.ipynb) has each one's formula and code.

# %% [markdown]
# ## The design
#
# A preset fills in the parameters that are left unset. These are the ones in force.

# %% tags=["parameters", "hide-input"]
# Parameters
preset = "quick"  # quick, laptop or paper. It fills in whatever is left as None
data = None  # a dataset, a list of them, or a folder of published ones
methods = None  # None is the seven of the paper's tables
path_column = None
label_column = None  # a header, or a list of 0/1 columns
domain_column = None
patient_column = None
backbone = None  # a ViT by name, folder or file, or a list of them
medical_backbone = None  # None is BiomedCLIP
side_backbone = None  # sidetune's CNN; None is ResNet-18
method_options = None  # such as {gmoe: {fusion: block, gate: input}}
metric = None  # accuracy, balanced_accuracy or auroc, which suits X-rays
augment = None  # small turns and zooms in training; on by default
flips = None  # mirror images too; on unless a class is named left or right
class_weights = None  # make rare classes weigh as much as common ones
max_train_images = None
max_validation_images = None
max_test_images = None
search_rates = None  # true tries two rates for each seed, and once a grid for the first
seeds = None
epochs = None
image_size = None
batch_size = None
learning_rates = None  # None is each method's own grid; validation chooses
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
from medlib.book import datasets, explorers
from medlib.book.source import source
from medlib.page import Page, parameters
from medlib.tasks import figures, tables

study = studies.MedVTABTables(**parameters())
page = Page(study)

# %%
page.design()

# %% tags=["hide-output"]
source("medlib.studies.medvtab", "MedVTABTables")

# %% [markdown]
# ## The data
#
# The book runs every method on two of the benchmark's tasks: photographs of single blood cells, with
# or without malaria (LHNCBC), and chest CT slices, with or without COVID-19 (COVID-C). Both name
# their patients, so none is in both training and test.

# %%
page.dataset()

# %% [markdown]
# The whole benchmark is larger (Table 10 and Figure 2). Give a folder of datasets as `data`, and
# this page runs each one that it finds there.

# %% tags=["hide-output"]
page.table("table_10", datasets.overview(study.dataset_facts()))
page.figure("figure_2", datasets.diversity())

# %% [markdown]
# ## The plan and its cost
#
# Validation chooses the epoch and, with `search_rates`, the learning rate. A table's **total** is the
# storage that 19 tasks would need, in backbones: 19X for full fine-tuning, and little over 1X for a
# linear head.

# %%
page.plan()

# %% tags=["remove-stderr"]
results = study.run(allow_failures=True)
page.trainings(results)

# %% [markdown]
# ## How much does freezing cost?
#
# In every column the paper ranks full fine-tuning first, adapters second, prompts next and the
# linear head last or nearly so. It gives no intervals. Here, each method is compared with the
# linear head on the same test patients.

# %%
page.figure("scores_by_method", figures.scores(results))
page.show(explorers.methods(results))

# %% [markdown]
# Each model's cost, its lead over the linear head, and its recall of each class:

# %% tags=["hide-output"]
page.show(results.summary())
page.table("leads", tables.leads(results, within=["task", "backbone"], over="linear"))
page.table("recall_by_class", tables.recalls(results))

# %% [markdown]
# ## Tables 1 to 3, ours and the paper's
#
# The paper gives neither its splits nor its recipe, so compare the order of the rows, not the
# numbers.

# %%
page.table("table_1", tables.by_modality(results, number=1))
page.table("table_2", tables.by_modality(results, number=2))
page.table("table_3", tables.by_modality(results, number=3))

# %% tags=["hide-output"]
page.table("table_1_published", tables.published(1))
page.table("table_2_published", tables.published(2))
page.table("table_3_published", tables.published(3))

# %% [markdown]
# ## Two backbones on eight tasks
#
# Methods that train only the top of a ViT can cache the rest, which lets the book run them on every
# image of more tasks. The second backbone is the first after tuning on other medical images, which is
# how we make a stand-in expert. It is no better a medical backbone: over these tasks it is behind with
# every method, though with the linear head not clearly.

# %%
page.beside("medvtab_tables-cached", figures.scores, tables.by_model)

# %% [markdown]
# ## What it means
#
# In the book's run, what matters is to learn new features: adapters are far ahead of a linear head,
# and so is Sidetune, whose CNN lies outside the ViT. Most such methods are hard to tell apart. Full fine-tuning is behind
# adapters, against the paper, although validation chose each one's learning rate. But it had only a
# few hundred images and steps, which is the setting that suits it least.

# %% [markdown]
# ## Verdicts

# %%
page.verdicts(results)

# %% [markdown]
# ## Departures from the paper
#
# LSPT is a reconstruction. Linear heads train on four fixed copies of each image, so that their
# features can be cached. [Departures](../departures.md) lists what the paper leaves open.

# %% [markdown]
# ## Run it at the paper's scale
#
# ```bash
# papermill notebooks/medvtab_tables.py result.ipynb --log-output \
#   -p preset paper -p data my/datasets
# ```
#
# Add `-p dry_run true` to see what it costs on your machine.

# %%
page.paper_cost()

# %% tags=["remove-cell"]
# Every table is a DataFrame, for questions of your own.
results.scores.groupby(["task", "method", "metric"]).score.agg(["mean", "std"])

# %% tags=["remove-cell"]
page.finish(results)
