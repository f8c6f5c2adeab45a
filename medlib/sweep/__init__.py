"""Train the runs that a store lacks, on every local core or GPU, or on Slurm."""
