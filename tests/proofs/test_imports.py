"""The provers' modules import each other one way."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("basalt_cert", cache_dir=None)
    modules = graph.find_descendants("basalt_cert.proofs.ptx")
    imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(modules) > 50
