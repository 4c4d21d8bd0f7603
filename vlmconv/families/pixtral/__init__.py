"""Pixtral and Mistral 3, in transformers' layout and in Mistral's own, and LightOnOCR, which has their tower."""
