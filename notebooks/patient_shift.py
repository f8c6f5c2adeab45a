# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # New patients
#
# Cells from one blood smear share its stain and its microscope. A model tested on other cells of
# the patients that it trained on may be recognising the smear. How much worse is it on patients
# that it has never seen?
#
# These are Tables 7 to 9 of *A Large-scale Medical Visual Task Adaptation Benchmark*
# ([Mo et al., 2024](https://arxiv.org/abs/2404.12876)), which use
# VPT-Deep on malaria cells. Any dataset with patients will do.

# %% [markdown]
# ## The method
#
# | | Train | Validate | Test |
# |---|---|---|---|
# | A seen patient's images | 55% | 20% | 25% |
# | An unseen patient's images | | | all |
#
# No image is in two columns, so any gap between the two test scores is owed to the patient.

# %% [markdown]
# ## The design
#
# A preset fills in the parameters that are left unset. These are the ones in force.

# %% tags=["parameters", "hide-input"]
# Parameters
preset = "quick"  # quick, laptop or paper. It fills in whatever is left as None
data = None  # the malaria cells' folder, or a table with patients
prompt_lengths = None  # the paper's rows are 1, 5, 20, 45, 80 and 187
patients = None  # how many take part; None is 160, or all if there are fewer
seen_patients = None  # None is 60 to 160 in steps of 20, scaled to that number
unseen_patients = None  # likewise, 20 to 100
equal_images_control = None  # on by default
path_column = None
label_column = None  # a header, or a list of 0/1 columns
domain_column = None
patient_column = None
backbone = None  # the general ViT: a name, a folder or a file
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
from medlib.book.source import source
from medlib.page import Page, parameters
from medlib.tasks import figures, tables

study = studies.PatientShift(**parameters())
page = Page(study)

# %%
page.design()

# %% tags=["hide-output"]
source("medlib.studies.patient_shift", "PatientShift")

# %% [markdown]
# ## The data
#
# Each malaria image is one red blood cell, and its file name says whose smear it was cut from. An
# infected patient has cells of both classes.

# %%
page.dataset()

# %% [markdown]
# ## The plan and its cost
#
# Patients stand in one fixed order. A model trains on the first ones, the **seen** patients, and is
# scored on images of theirs that it never trained on and on the last, **unseen** patients. One
# training serves every number of unseen patients.

# %%
page.plan()

# %% tags=["remove-stderr"]
results = study.run(allow_failures=True)
page.trainings(results)

# %% [markdown]
# ## One group of patients, split several ways (Table 7)

# %%
page.table("table_7", tables.by_patients(results, number=7))
page.table("table_7_published", tables.published(7))

# %% [markdown]
# ## One model, more unseen patients (Table 8)
#
# The model is the same in every column, so they can differ only by which patients are scored.

# %%
page.table("table_8", tables.by_patients(results, number=8))
page.table("table_8_published", tables.published(8))

# %% [markdown]
# ## More seen patients, the same unseen ones (Table 9)
#
# The paper finds a peak at 80 to 100 seen patients. But more patients also bring more images. The
# **control** gives every column as many images as the smallest, so that only their variety changes.

# %%
page.table("table_9", tables.by_patients(results, number=9))
page.table("table_9_control", tables.by_patients(results, number=9, images="equal"))
page.table("table_9_published", tables.published(9))
page.figure("patients", figures.patients(results))

# %% [markdown]
# Each group of unseen patients against the same model's seen patients:

# %% tags=["hide-output"]
page.table("leads", tables.leads(results, within=["prompt_length", "images", "seen_patients"]))

# %% [markdown]
# ## What it means
#
# **New patients cost nothing that this run can show.** Every group of them scores within about two
# points of the same model's seen patients, and more often above than below. But the interval still
# allows a loss of over two points, so the paper's claim is neither confirmed nor refuted.
#
# **There is no sign of the paper's peak.** On the same unseen patients, the best score is with 140
# seen patients, and all five lie within a point. The control, which has no more images, gains
# nothing from 60 patients to 140.
#
# More seeds would hardly help. They differ by about a point, and the intervals are
# several times as wide because the test patients are few. The book also runs only one of the
# paper's six numbers of prompts.

# %% [markdown]
# ## Verdicts

# %%
page.verdicts(results)

# %% [markdown]
# ## Departures from the paper
#
# It speaks of 160 infected patients, but the dataset has 150. Ours are 160 of all 200, with
# uninfected patients spread evenly through the order.

# %% [markdown]
# ## Run it at the paper's scale
#
# ```bash
# papermill notebooks/patient_shift.py result.ipynb --log-output \
#   -p preset paper -p data my/malaria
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
