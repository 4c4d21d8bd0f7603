"""GLM-4.1V to 4.6V, dense and MoE, and GLM-OCR."""
