"""Run a method over Flower: the plan, the sites and the rounds."""
