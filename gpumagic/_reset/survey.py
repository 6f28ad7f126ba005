"""All that a reset asks of the whole heap, from one look at it."""

from functools import partial
from typing import NamedTuple

from gpumagic._core.introspection import can_be_tracked
from gpumagic._freeing.checks import libraries_with_graphs
from gpumagic._freeing.plan import Request
from gpumagic._heap.objects import all_instances, tracked_instances
from gpumagic._heap.roots import Namespace
from gpumagic._libraries.cuda_classes import BINDINGS, are_bindings_in_use, graph_classes
from gpumagic._process.runtime import Runtime
from gpumagic._snapshot.references import Unshared, unshared_memory


class Survey(NamedTuple):
    """What one look at the heap showed. It keeps none of the user's objects."""

    has_streams: bool
    graphs: set[str]  # the libraries that have a live CUDA graph
    unshared: Unshared  # of what the request may drop


def take_survey(runtime: Runtime, namespace: Namespace, request: Request) -> Survey:
    libraries = runtime.libraries()
    code = namespace.roots().code
    stream_types = [cls for library in libraries for cls in library.cuda_objects.stream_types()]
    array_types = [cls for library in libraries for cls in library.array_types]
    tracked_types = list(filter(can_be_tracked, array_types))
    graph_types = [cls for library in libraries for cls in library.cuda_objects.graph_types()]
    wanted = [*stream_types, *tracked_types, *graph_types]
    packages = tuple(package for library in libraries for package in library.packages)
    # The collector does not list the bindings' graphs, and searching for such objects takes ten times as long.
    if not all(map(can_be_tracked, wanted)) or are_bindings_in_use(code, packages):
        wanted += graph_classes(*BINDINGS)
    with runtime.looking():
        found = all_instances(wanted)
        find = partial(tracked_instances, objects=found)
        roots = namespace.roots()
        # A dry run cannot look again once the names have gone.
        named = {id(root.values[0]) for root in roots.entries if request.dry_run and request.deletes(root)}
        graphs = libraries_with_graphs(runtime, named, find)
        unshared = unshared_memory(runtime, roots, request.sparing_graphs(graphs).may_drop, found)
        return Survey(bool(find(stream_types)), graphs, unshared)
