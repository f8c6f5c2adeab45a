# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Which way to adapt a ViT? The comparison on your images
#
# A pretrained vision transformer can be adapted by training all of it, a head on top of it, small
# adapters inside it, or a few extra input tokens. This page runs the comparison of *A Large-scale
# Medical Visual Task Adaptation Benchmark* (Med-VTAB) on your task, and saves the best model.
#
# ```bash
# papermill notebooks/your_task.py result.ipynb --log-output -p data my/images
# medlib predict results/your_task/model new/*.png
# ```

# %% [markdown]
# ## The method
#
# Each of the [methods](../manual/methods.md) trains another part of the same ViT, on the same images.
# Each split then has one job:
#
# | Split | Decides |
# |---|---|
# | Training | The weights |
# | Validation | The epoch, the learning rate, and the method that is saved |
# | Test | Nothing. It only describes the choice |

# %% tags=["parameters", "hide-input"]
# Parameters
preset = "quick"  # quick, laptop or paper. It fills in whatever is left as None
data = None  # a folder of class folders, or a table; None is the built-in example
methods = None  # None is all, but moe and gmoe only with a medical_backbone or the paper preset
positive_label = None  # the class that sensitivity is about, against the rest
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
search_rates = None  # try both of each method's rates; off in quick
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
from medlib.page import Page, parameters
from medlib.tasks import diagnosis, figures, tables

study = studies.YourTask(**parameters())
page = Page(study)

# %% [markdown]
# ## The data, as the model sees it
#
# Images keep their proportions, on a black square. If what tells the classes apart is too small
# to see here, raise `image_size`.

# %%
page.dataset()
page.figure("counts", figures.class_counts(study.manifests[0]))
page.figure("inputs", study.preview())

# %% [markdown]
# ## The plan and its cost

# %%
page.plan()

# %% tags=["remove-stderr"]
results = study.run(allow_failures=True)
page.trainings(results)

# %% [markdown]
# ## Which method?
#
# Where two methods are not clearly different, the one with fewer trainable parameters is the
# cheaper to train and to keep.

# %%
page.show(diagnosis.verdict(results))
page.figure("scores_by_method", figures.scores(results))
page.show(results.summary())
page.table("recall_by_class", tables.recalls(results))

# %% [markdown]
# A validation score that is still rising at the last epoch asks for more `epochs`. One that peaks
# early while the loss goes on falling asks for more images.

# %%
page.figure("learning_curves", figures.learning_curves(results))

# %% [markdown]
# ## Where does the chosen model fail?

# %%
page.figure("confusion", diagnosis.confusion(results))
page.table("scores_by_domain", diagnosis.by_domain(results))
page.figure("worst_errors", diagnosis.worst_errors(results))

# %% [markdown]
# ## Can its probabilities be trusted?
#
# A calibrated model is right nine times in ten when it is 90% sure. With two classes or a
# `positive_label`, a table follows of what another threshold would do. `medlib predict` names the
# likeliest class, so apply such a threshold to the probabilities that it prints.

# %%
page.figure("calibration", diagnosis.calibration(results))
page.table("threshold", diagnosis.operating_point(results, positive=study.positive_label))

# %% [markdown]
# ## Before you rely on this
#
# - The scores hold for images like the test split's. Another scanner or hospital needs its own.
# - The `quick` and `laptop` presets train a small ViT on a share of the images. Raise
#   `max_train_images`, or add `-p preset paper`, for the best model that your data can give.
#   `-p dry_run true` shows the cost first.

# %% tags=["remove-cell"]
# Every table is a DataFrame, for questions of your own.
results.scores.groupby(["task", "method", "metric"]).score.agg(["mean", "std"])

# %% tags=["remove-cell"]
page.finish(results)
