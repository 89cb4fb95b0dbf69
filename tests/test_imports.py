import graphlib

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too. A package may gather the names of its own modules."""
    graph = grimp.build_graph("flowlayers", cache_dir=None)
    imports = {
        module: {
            other for other in graph.find_modules_directly_imported_by(module) if not module.startswith(f"{other}.")
        }
        for module in graph.modules
    }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100
