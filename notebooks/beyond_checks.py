# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Two outside checks
#
# A pipeline can agree with itself and still be wrong. So this page trains the grid studies'
# ResNet-18 on whole datasets, and asks two questions whose answers come from outside it.
#
# Does it score what others have published? And when the audit finds test images with a twin in
# training, what were they worth? That is
#
# $$\text{accuracy}_\text{twins kept} - \text{accuracy}_\text{twins dropped},$$
#
# on the same test images.

# %% [markdown]
# ## The design
#
# A preset fills in the parameters that are left unset. These are the ones in force.

# %% tags=["parameters", "hide-input"]
# Parameters
preset = "quick"  # quick, laptop or paper. It fills in whatever is left as None
data = None  # a dataset's folder, a folder of class folders or a table; or a list of them
path_column = None
label_column = None  # a header, or a list of 0/1 columns
domain_column = None
patient_column = None
max_train_images = None
max_validation_images = None
max_test_images = None
seeds = None
epochs = None
image_size = None
batch_size = None
learning_rates = None  # with several, validation chooses
backbone = None  # a timm model, or a folder that holds one
window = None  # for CT: lung, mediastinum, abdomen, liver, brain or bone
views = None  # for volumes: from axial, coronal and sagittal
slices = None  # of each view of a volume
leaks = None  # unused: both ways are run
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
from medlib.book.source import source
from medlib.page import Page, parameters
from medlib.tasks import checks

study = studies.BeyondChecks(**parameters())
page = Page(study)

# %%
page.design()

# %% tags=["hide-output"]
source("medlib.studies.beyond", "BeyondChecks")

# %% [markdown]
# ## The data
#
# BreastMNIST and RetinaMNIST are small, and have published scores for this network. Brain-Tumor is a
# much-used MRI set, most of whose test images [have a twin](../manual/audit.md) in training.

# %%
page.dataset()

# %% [markdown]
# ## The plan and its cost

# %%
page.plan()

# %% tags=["remove-stderr"]
results = study.run(allow_failures=True)
page.trainings(results)

# %% [markdown]
# ## Beside MedMNIST's published scores
#
# The recipes differ: ours starts from ImageNet weights and trains briefly. So expect the same
# neighbourhood, not the same number.

# %%
page.table("beside_published", checks.beside_published(results))

# %% [markdown]
# ## What a leak is worth
#
# Dropping a twin also takes an image from training, so a small part of the difference is less data.

# %%
page.table("worth_of_leaks", checks.worth_of_leaks(results))

# %% [markdown]
# ## What it means
#
# In the book's run, every published score is above our mean, by 1 to 6 points, and inside our
# interval. Those intervals are wide, so this rules out a gross fault and not a small one.
#
# Brain-Tumor's twins are worth over 5 points. That is why `leaks` is `drop` by default.

# %% [markdown]
# ## Run it at the paper's scale
#
# ```bash
# papermill notebooks/beyond_checks.py result.ipynb --log-output \
#   -p preset paper -p data '[breastmnist, retinamnist]'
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
