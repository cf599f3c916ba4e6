"""Image generation with Chameleon: the parts behind train_anole.py.

The VQGAN turns a picture into codes, which are indices into its codebook. Each code has a token id of its own.
A layout is a way to store the weights: the hub's (transformers'), Meta's, or the fork's. "The fork" is the edited
copy of transformers that comes with "the original", the code at GAIR-NLP/anole.
"""
