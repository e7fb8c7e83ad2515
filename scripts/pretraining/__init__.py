"""Pretraining on generated images.

Each generator draws *things* in families of near misses, and two views of each thing. It returns N×24×24 in 0..1:
all first views, then all second views.
"""
