"""Scores, their intervals and calibration, from counts that add up across sites."""
