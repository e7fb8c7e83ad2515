"""Pretraining on generated images.

Each generator draws `count` *things*, in families of near misses, and two views of each thing. It
returns 2·count×24×24 in 0..1: all first views, then all second views.

Every draw comes from one `Chance`, so the order of the draws is part of what a seed gives.
"""
