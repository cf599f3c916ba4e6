"""Image generation with Chameleon: the parts behind train_anole.py."""
