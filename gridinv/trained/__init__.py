"""All that a trained model holds, and its file."""
