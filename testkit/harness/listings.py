"""Tensor names and shapes for `Tiny.extra`, where no class of the original model gives them."""


def linear(name, outputs, *inputs, bias=True):
    """A linear layer, or with more `inputs` a convolution."""
    return {f"{name}.weight": (outputs, *inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def norm(name, width, bias=True):
    return linear(name, width, bias=bias)


def under(prefix, *listings):
    """The listings together, with a prefix before each name."""
    return {f"{prefix}.{name}": shape for listing in listings for name, shape in listing.items()}


def repeated(prefix, count, *listings):
    """The listings under `prefix.0`, `prefix.1` and so on."""
    return {name: shape for index in range(count) for name, shape in under(f"{prefix}.{index}", *listings).items()}
