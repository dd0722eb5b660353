"""Graph attention layers and models."""
