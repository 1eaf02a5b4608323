"""The conventions of single-cell formats: which matrix is meant, and what names its axes."""

from dataclasses import replace

from mkcf.errors import InputError
from mkcf.io.formats import anndata, loom
from mkcf.io.formats.contents import Contents, FoundMatrix, matrices_at
from mkcf.io.sources.sparse import decode
from mkcf.io.sources.tree import Array, Group, Node, Transposed, listing, member


def from_anndata(root: Group, picked: Node, steps: list[str]) -> Contents:
    """`picked` lies at `steps` below `root`, which may also be MuData's own annotations."""
    if steps in ([], ["raw"]):
        assert isinstance(picked, Group)
        if (main := picked.get("X")) is None:
            raise InputError(f"{picked.origin} has no X; pick a matrix with ::.{listing(picked)}")
        picked, steps = decode(main), [*steps, "X"]
    section = steps[0]
    matrices, unused = matrices_at(picked, steps[-1])
    is_raw = section in ("raw", "raw.X")  # the second is its name in files from before version 0.7
    genes = anndata.index(member(root, "raw", "var") if is_raw else root.get("var"))
    if section in ("X", "layers", "raw.X") or steps == ["raw", "X"]:
        matrices = [replace(m, is_features=True, feature_names=genes) for m in matrices]
    elif section == "obsm":
        matrices = [replace(m, is_features=True) for m in matrices]
    ids = genes if {"varm", "varp"} & set(steps[:2]) else anndata.index(root.get("obs"))
    return Contents(matrices, None if section == "uns" else ids, unused, "AnnData")


def from_mudata(root: Group) -> Contents:
    """Each modality's X is a view. Modalities may hold different cells, in different orders."""
    modalities = anndata.modalities(root)
    if root.attrs.get("axis", 0) == 1:
        raise InputError(
            f"{root.origin} holds different samples in each modality (its axis is 1). Give "
            f"{' '.join(modality.origin for modality in modalities.values())} --stack"
        )
    matrices, unused = [], []
    for name, modality in modalities.items():
        if (main := modality.get("X")) is None:
            unused.append(f"mod/{name} (it has no X)")
            continue
        cells, genes = (anndata.index(modality.get(frame)) for frame in ("obs", "var"))
        for matrix in matrices_at(decode(main), name)[0]:
            matrices.append(replace(matrix, is_features=True, feature_names=genes, ids=cells))
    if not matrices:
        raise InputError(f"{root.origin} has no modality with an X. Pick a matrix with FILE::path.")
    return Contents(matrices, unused=unused, convention="MuData")


def from_loom(root: Group, picked: Node, steps: list[str]) -> Contents:
    """`matrix` and the layers are genes x cells. An attribute has a row for each cell or gene."""
    if not steps:
        picked, steps = root.array("matrix"), ["matrix"]
    section = steps[0]
    cells, genes = loom.names(root, "col_attrs"), loom.names(root, "row_attrs")
    is_of_genes = section.startswith("row_")
    if section.endswith("_graphs"):
        picked = loom.graph(picked, root.array("matrix").shape[0 if is_of_genes else 1])
    matrices, unused = matrices_at(picked, steps[-1])
    if section in ("matrix", "layers"):
        matrices = [
            FoundMatrix(m.name, Transposed(m.node), True, genes)
            for m in matrices
            if isinstance(m.node, Array)
        ]
    elif section.endswith("_attrs"):
        matrices = [replace(m, is_features=True) for m in matrices]
    elif not section.endswith("_graphs"):
        return Contents(matrices, unused=unused)
    return Contents(matrices, genes if is_of_genes else cells, unused, "Loom")
