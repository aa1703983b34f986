"""Models from a Hugging Face hub, in one cache for all."""
