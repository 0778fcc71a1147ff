"""Breast lesion subtypes in ultrasound, with a flag for the unfamiliar (TriAug, arXiv:2402.07452)."""

BUNDLE = "breast_us_ood"
