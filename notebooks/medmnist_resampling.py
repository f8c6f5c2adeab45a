# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Is it only the imbalance?
#
# On Organ{A,C,S}MNIST, *Multi-domain improves out-of-distribution and data-limited scenarios for
# medical image analysis*
# ([Ozkan and Boix, 2023](https://arxiv.org/abs/2310.06737)) finds that specialised and multi-domain models have about the same ID
# accuracy. But that dataset is lopsided: most images are axial, and the liver outnumbers every
# other organ. Would the two models still match if every organ had as many images in every view?

# %% [markdown]
# ## The method
#
# Cap every class × view cell $c$ at one size $m$, and compare the two models again:
#
# $$n_c \;\to\; \min(n_c, m).$$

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
train_per_cell = None  # the uniform distribution's cap: 600, or a small dataset's smallest cell
validation_per_cell = None  # likewise, 95
models = None  # such as multi-domain, specialized, multi-domain-corrected
ood_levels = None  # the paper has level 0 only
sampling_percents = None  # percentages of each distribution to use
cells = None  # [[organ, view], ...] or all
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

study = studies.MedMNISTResampling(**parameters())
page = Page(study)

# %%
page.design()

# %% tags=["hide-output"]
source("medlib.studies.organs", "MedMNISTResampling")

# %% [markdown]
# ## The data

# %%
page.dataset()
page.examples("examples")
page.figure("counts", figures.counts(study.manifest))

# %% [markdown]
# ## The plan and its cost
#
# The **uniform** distribution caps every cell at the same number of images. Both distributions are
# then thinned by the sampling percentage. Every cell is scored, and none loses any more images.

# %%
page.figure("distributions", figures.largest_amounts(study.design()))
page.plan()

# %% tags=["remove-stderr"]
results = study.run(allow_failures=True)
page.trainings(results)

# %% [markdown]
# ## Does balance change the comparison? (Figure 9)
#
# The paper finds that it does not. Compare the gap between the two lines in each panel, not their
# heights: at one percentage, the uniform distribution has fewer images.

# %%
page.figure("figure_9", curves.accuracy_by_series(results))
page.show(results.summary())

# %% [markdown]
# ## What it means
#
# In the book's run, even cells leave the gap as it was: averaged over the samplings, pooling leads by
# about 3 points both ways. That is a weak test of balance, since BRISC was nearly even to begin with.
#
# The lead comes from the small samples. With all the images, the two models cannot be told apart in
# either distribution. [A fair race](beyond_fair_specialists.ipynb) asks how much of it is only the
# pooled model's extra steps.

# %% [markdown]
# ## Verdicts

# %%
page.verdicts(results)

# %% [markdown]
# ## Departures from the paper
#
# - Today's OrganCMNIST has a cell of 595 training images, which stays just under the cap of 600.
# - The book sets `train_per_cell` a little under BRISC's smallest cell.
# - ID accuracy covers the same cells for both models, and sampling is per cell.

# %% [markdown]
# ## Run it at the paper's scale
#
# ```bash
# papermill notebooks/medmnist_resampling.py result.ipynb --log-output \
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
