"""Gradient descent: the textbook iteration, and the solver that needs no tuning."""
