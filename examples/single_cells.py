"""Cluster the blood cells that come with scanpy, and carry on in scanpy. Needs scanpy."""

import scanpy as sc

import mkcf

sc.datasets.pbmc68k_reduced().write_h5ad("cells.h5ad")

store = mkcf.build_kernels("cells.h5ad::obsm/X_pca", force=True)
mkcf.cluster(store, 8, "clusters")
mkcf.export("clusters", "clustered.h5ad", into="cells.h5ad")

cells = sc.read_h5ad("clustered.h5ad")
# This file has a graph of its own, so mkcf's is found by its key.
sc.tl.diffmap(cells, neighbors_key="mkcf")
sc.tl.rank_genes_groups(cells, "mkcf", method="t-test")

for cluster, members in cells.obs.groupby("mkcf", observed=True):
    markers = ", ".join(cells.uns["rank_genes_groups"]["names"][cluster][:3])
    print(f"{cluster}: {len(members)} cells, mostly {members['bulk_labels'].mode()[0]}; {markers}")
