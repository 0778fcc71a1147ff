"""The file in which MONAI Label looks for the app class, in the server and in training subprocesses."""

from monai_apps.label.app import App

__all__ = ["App"]
