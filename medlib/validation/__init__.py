"""One model on labelled images: the measures that reviewers expect, their figures, and its card."""
