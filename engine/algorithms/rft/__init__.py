"""Rejection-sampling fine-tuning (RFT)."""
