"""Makes a compressor for any decoder, without labels or training."""

from .fitting import calibrated_model

__all__ = ["calibrated_model"]
