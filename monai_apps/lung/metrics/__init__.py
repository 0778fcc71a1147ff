"""FROC analysis of candidates, and evaluation of a model on a dataset."""
