# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Seven ways to adapt a ViT
#
# Fine-tuning a whole vision transformer means storing a whole transformer for each task. How much
# is lost by freezing it, and training only a linear head, small adapters, or *prompts*: a few
# learned tokens that join the image's patches?
#
# These are Tables 1 to 3 of *A Large-scale Medical Visual Task Adaptation Benchmark* (Med-VTAB).
#
# ```bash
# papermill notebooks/medvtab_tables.py result.ipynb --log-output -p data '[malaria, covid_ct]'
# ```

# %% tags=["parameters", "hide-input"]
preset = "quick"  # quick, laptop or paper. It fills in whatever is left as None
data = (
    None  # a dataset's folder, class folders or a table; a list of those; or a folder of datasets
)
methods = None  # None is the seven of the paper's tables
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
workers = None
slurm = None  # sbatch options, such as {partition: gpu, gres: "gpu:1", jobs: 8}
out = None  # folder for figures and tables
store = None  # folder for finished runs and caches
dry_run = False  # show the plan and its cost, and train nothing

# %%
from medlib import studies
from medlib.page import Page
from medlib.report import benchmark_tables, comparisons, datasets

page = Page(studies.MedVTABTables, globals())

# %% [markdown]
# ## The data

# %%
page.dataset()

# %% [markdown]
# The whole benchmark is larger (Table 10 and Figure 2). Give a folder of datasets as `data`, and
# this page runs each one that it finds there.

# %%
page.show("table_10", datasets.overview([task.name for task in page.study.tasks]))
page.show("figure_2", datasets.diversity())

# %% [markdown]
# ## The plan and its cost
#
# Validation chooses the epoch and the learning rate. A table's **total** is the storage that 19
# tasks would need, in backbones: 19X for full fine-tuning, and little over 1X for a linear head.

# %%
page.plan()

# %% tags=["remove-stderr"]
page.train()

# %% [markdown]
# ## How much does freezing cost?
#
# In every column the paper ranks full fine-tuning first, adapters second, prompts next and the
# linear head last or nearly so. It gives no intervals. Here, each method is compared with the
# linear head on the same test patients.

# %%
page.result("scores_by_method", comparisons.scores)
page.summary()
page.result("leads", benchmark_tables.leads, within=["task", "backbone"], over="linear")
page.result("recall_by_class", benchmark_tables.recalls)

# %% [markdown]
# ## Tables 1 to 3, ours and the paper's
#
# The paper gives neither its splits nor its recipe, so compare the order of the rows, not the
# numbers.

# %%
for number in 1, 2, 3:
    page.result(f"table_{number}", benchmark_tables.by_modality, number=number)
    page.show(f"table_{number}_published", benchmark_tables.published(number))

# %% [markdown]
# ## Departures from the paper
#
# LSPT is a reconstruction. Linear heads train on four fixed views of each image, so that their
# features can be cached. The book's page of departures lists what the paper leaves open.

# %% tags=["remove-cell"]
page.finish()
