"""Uploads runs to the Hugging Face Hub, and downloads them."""
