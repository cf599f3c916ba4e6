"""What only one training script needs: its data format, model parts, demo and tools."""
