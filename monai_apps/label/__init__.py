"""The MONAI Label app: both models, a datastore, and the review page."""
