"""Hugging Face's libraries, and Lightning."""
