"""The search for a task's best model: a race within a budget, and a blend of its finalists."""
