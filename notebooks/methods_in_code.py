# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The fourteen methods, in formulas and code
#
# A ViT cuts an image into patches, turns each into a token, and passes the tokens $x$ through blocks
# $B_1, \dots, B_L$. It pools the result into features $f$, and a head turns those into a logit for
# each class. Every method trains that head, and they differ in what else they train.
#
# The code on this page is read from the library as the page is made. `self.tower` is the ViT, frozen
# unless a method says otherwise.

# %%
from medlib.book.source import source

METHODS = "medlib.models.methods"

# %% [markdown]
# ## The top alone
#
# **`linear`** trains nothing else, and **`mlp3`** two hidden layers $H$. The frozen part is the
# `prefix`, which is computed once and cached.
#
# $$\begin{aligned} z &= W f + b \\ z &= W H_2(H_1(f)) + b \end{aligned}$$

# %%
source(f"{METHODS}.heads", "Linear.prefix", "Linear.from_prefix", "MLP3")

# %% [markdown]
# **`sidetune`** ([Zhang et al., 2020](https://arxiv.org/abs/1912.13503)) trains a small CNN $S$ beside
# the ViT, and one number $a$ that blends them.
#
# $$\sigma(a)\, f + (1 - \sigma(a))\, P\,S(\text{image})$$

# %%
source(f"{METHODS}.sidetune", "Sidetune")

# %% [markdown]
# ## Some of the ViT's own weights
#
# Each block stays $x_l = B_l(x_{l-1})$. **`full`** trains every $B_l$, **`partial1`** only $B_L$, and
# **`bias`** only the $b$ of every layer $W x + b$.

# %%
source(f"{METHODS}.subsets", "Full", "Partial1.__init__", "Bias")

# %% [markdown]
# **`lora`** ([Hu et al., 2022](https://arxiv.org/abs/2106.09685)) adds a product of two thin matrices
# to each block's attention weights.
#
# $$W \;\to\; W + U D$$

# %%
source(f"{METHODS}.lora", "LoRA")

# %% [markdown]
# ## Adapters
#
# **`adapter`** follows each block with a narrow layer that starts as nothing.
#
# $$\begin{aligned} h &= B_l(x_{l-1}) \\
# x_l &= h + U_l\,\operatorname{GELU}(D_l h) \end{aligned}$$

# %%
source(f"{METHODS}.adapters", "bottlenecks", "adapted_features")

# %% [markdown]
# **`moe`**, a mixture of experts, has adapters in a general and a medical ViT, and adds their features.
# **`gmoe`** gates them instead. [A later page](gmoe_by_hand.ipynb) builds it by hand.
#
# $$\begin{gathered} \alpha = \sigma(g) \\
# \alpha \odot f_\text{general} + (1 - \alpha) \odot f_\text{medical} \end{gathered}$$

# %%
source(f"{METHODS}.experts", "MoE.features", "Sum", "Gate.forward")

# %% [markdown]
# ## Prompts
#
# **`vpt-shallow`** ([Jia et al., 2022](https://arxiv.org/abs/2203.12119)) puts learned tokens $p$
# before the first block, and they flow on with the image's.
#
# $$[p_l, x_l] = B_l([p_{l-1}, x_{l-1}])$$

# %%
source(f"{METHODS}.prompts", "Shallow")

# %% [markdown]
# **`vpt-deep`** gives each block its own, and throws their outputs away.
#
# $$[\,\_\,, x_l] = B_l([p_l, x_{l-1}])$$

# %%
source(f"{METHODS}.prompts", "Deep")

# %% [markdown]
# **`gapt`** ([Yoo et al., 2023](https://arxiv.org/abs/2306.05067)) lets shallow prompts bypass each
# block, by a gate $g_l$. With $\tilde p_l$ the block's output for them,
#
# $$p_l = \sigma(g_l)\, \tilde p_l + (1 - \sigma(g_l))\, p_{l-1}$$

# %%
source(f"{METHODS}.prompts", "Gated")

# %% [markdown]
# **`lspt`** hands each block's prompts what the last block made of its own, and the mean patch
# $\bar x$, through an LSTM. Ours is a reconstruction from descriptions of it.
#
# $$\hat p_{l+1} = \operatorname{LSTM}(p_{l+1},\; \tilde p_l + \bar x_l)$$

# %%
source(f"{METHODS}.prompts", "LongTerm.features")
