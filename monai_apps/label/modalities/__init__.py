"""Modality adapters: everything that differs between CT and ultrasound is a method of `Study`."""
