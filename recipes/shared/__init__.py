"""Machine learning that two or more recipes need."""
