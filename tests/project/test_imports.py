from graphlib import TopologicalSorter

import grimp


def test_no_files_form_a_circle():
    """import-linter compares siblings, so it would miss a circle through a package's `__init__.py`."""
    graph = grimp.build_graph("torchmemlint", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # Raises CycleError with the files.
    assert order.index("torchmemlint.model.findings") < order.index("torchmemlint.cli.check")
