# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A control with nothing to share
#
# A multi-domain model recalls digits that one modality never showed it. If that is because the
# domains share information, it should stop when they share none.
#
# So *Multi-domain improves out-of-distribution and data-limited scenarios for medical image
# analysis*
# ([Ozkan and Boix, 2023](https://arxiv.org/abs/2310.06737)) takes one modality of PolyMNIST and makes two artificial domains, digits 0 to 4 and
# digits 5 to 9. The digits 0 and 5 become one class, 1 and 6 another, and so on. With every 7 held
# out, the 2s are all that is left of their class.

# %% [markdown]
# ## The method
#
# $$\begin{aligned} \text{class} &= \text{digit} \bmod 5 \\
# \text{domain} &= \lfloor \text{digit} / 5 \rfloor \end{aligned}$$
#
# The two members of a class now share a label and nothing else.

# %% [markdown]
# ## The design
#
# A preset fills in the parameters that are left unset. These are the ones in force.

# %% tags=["parameters", "hide-input"]
# Parameters
preset = "quick"  # quick, laptop or paper. It fills in whatever is left as None
data = None  # MNIST's IDX files, the released PolyMNIST, or a table; None downloads MNIST
backgrounds = None  # your own photographs, one for each modality: a folder or a list
path_column = None
label_column = None
domain_column = None
patient_column = None
sampling_percents = None  # percentages of 1,000 images a cell
test_images_per_cell = None  # the paper has 891
models = None  # the control has the multi-domain model only
ood_levels = None  # percentages of the held-out digit to remove
cells = None  # [[digit, modality], ...] to hold out in turn, or all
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
from medlib.book.source import source
from medlib.grid import curves, figures
from medlib.page import Page, parameters

study = studies.PolyMNISTControl(**parameters())
page = Page(study)

# %%
page.design()

# %% tags=["hide-output"]
source("medlib.studies.polymnist", "PolyMNISTControl")

# %% [markdown]
# ## The data

# %%
page.dataset()
page.examples("examples")
page.figure("counts", figures.counts(study.manifest))

# %% [markdown]
# ## The plan and its cost
#
# Each model trains on the ten digits of one modality, with five classes as its output. A held-out
# digit is recalled when the model gives it its partner's class.

# %%
page.plan()

# %% tags=["remove-stderr"]
results = study.run(allow_failures=True)
page.trainings(results)

# %% [markdown]
# ## Does recall fall to chance? (Figure 6)
#
# The paper has the mean at chance, one in five, at level 100. But a network does not guess: it
# gives an unseen digit the class of whatever that digit resembles. So look at each digit too. One
# that resembles its partner, as 4 does 9, can stay far above chance while others fall to zero.

# %%
page.figure("figure_6", curves.recall_by_level(results))
page.show(results.summary())

# %% [markdown]
# ## What it means
#
# In the book's run, recall collapses as the paper says, to chance or less. The pairs that look
# alike, 4 with 9 and 3 with 8, keep the most of it, and every other digit keeps under a tenth. So the
# transfer on PolyMNIST does come from what the domains share.

# %% [markdown]
# ## Verdicts

# %%
page.verdicts(results)

# %% [markdown]
# ## Departures from the paper
#
# - The paper reports only the mean. The panel for each digit is ours.
# - The `quick` and `laptop` presets hold each digit out in one modality rather than in all five,
#   and train with batches of 128 at a rate of 0.001.

# %% [markdown]
# ## Run it at the paper's scale
#
# ```bash
# papermill notebooks/polymnist_control.py result.ipynb --log-output \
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
