"""DeepSeek-OCR and Unlimited-OCR: SAM, then CLIP without its patch embedding."""
