"""What each framework means by its tensors: names, optimizers and stacking rules."""
