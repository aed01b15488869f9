"""Bootstraps and permutation tests, of any statistic and of any fit."""
