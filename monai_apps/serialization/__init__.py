"""Model files and checkpoints, and the migration of their older formats."""
