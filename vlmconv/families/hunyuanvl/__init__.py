"""HunYuan-VL, the architecture of HunyuanOCR."""
