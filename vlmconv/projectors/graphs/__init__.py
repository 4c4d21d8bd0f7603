"""What the runtime needs and does for each projector type. One module describes one graph, or a few related.

Planning, `inspect`, `tokens` and the type policy all read these descriptions, so they hold for any mmproj.
The C++ files that the modules cite lie in llama.cpp's tools/mtmd, as of the release that `upstream.py` names.
"""

from vlmconv.projectors.graphs.base import Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.lookup import graph_class, graphs_of, roles

__all__ = ["Graph", "Layout", "Slot", "graph", "graph_class", "graphs_of", "roles"]
