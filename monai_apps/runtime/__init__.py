"""Devices, threads, distributed runs and the batch runner. Nothing here imports MONAI."""
