"""Simulation studies, power, sample size and calibration."""
