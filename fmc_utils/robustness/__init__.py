"""`evaluate_robustness`: a classifier's accuracy under corruptions, with and without defenses."""
