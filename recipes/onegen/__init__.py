"""What only train_onegen.py needs: workflow files, rows, sampling, the model, and the retrieval tools."""
