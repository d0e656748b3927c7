"""Hyper-parameter search. `search.tune` is the way in; docs/tuning.md is the manual."""
