"""Each model family, defined once as a graph that any executor can run. Nothing here imports a backend."""

from foredraft.models.families import graph_for
from foredraft.models.graph import Graph
from foredraft.models.settings import Unsupported

__all__ = ["Graph", "Unsupported", "graph_for"]
