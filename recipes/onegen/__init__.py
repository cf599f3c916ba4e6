"""What only train_onegen.py needs: workflow files, rows, sampling, the model, and the retrieval tools.

A marker is a special token, such as [Q] or [D], whose last hidden state is used as a search vector.
A row is one tokenized training record or document. "The original" is the code at zjunlp/OneGen.
"""
