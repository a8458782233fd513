"""Loading a trained model, and running it without training it."""
