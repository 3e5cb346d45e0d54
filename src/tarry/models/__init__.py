"""Pretrained models, from a Hugging Face name or a folder."""

from tarry.models.loading import load

__all__ = ["load"]
