"""What two or more training scripts need. Scripts call it; it never calls them back."""
