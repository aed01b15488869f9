"""Covariances, tests, profiles and the delta method."""
