"""One module per family. Each is imported on first use, so `@register` is the only list of them."""
