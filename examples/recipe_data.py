"""Write the small simulated files of docs/recipes.md, with their planted groups in truth.tsv."""

import gzip
from pathlib import Path

import numpy as np
from scipy.io import mmwrite
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist, pdist

rng = np.random.default_rng(0)
truth = {}


def samples(prefix, count, groups):
    """Ids, and the group of each."""
    ids, labels = [f"{prefix}{i}" for i in range(count)], rng.integers(groups, size=count)
    truth.update(zip(ids, labels, strict=True))
    return np.array(ids), labels


def points(labels, features):
    return rng.normal(2 * rng.standard_normal((labels.max() + 1, features))[labels])


def lines(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


ids, labels = samples("genome", 1500, 6)
np.save("distances.npy", pdist(points(labels, 12)).astype(np.float32))
np.savetxt("genomes.txt", ids, "%s")

# FastANI's table. It leaves out distant pairs, and has each of the others in both directions.
ids, labels = samples("isolate", 400, 90)
genomes = rng.normal(0, 1.6, (90, 30))[labels] + rng.normal(0, 0.25, (len(ids), 30))
identity = (100 - cdist(genomes, genomes)).round(2)
pairs = np.argwhere(identity > 89)
Path("ani.tsv").write_text(lines((ids[i], ids[j], identity[i, j], 900, 1000) for i, j in pairs))

# BLAST's table: the 12th column is the bit score. Each of the last 60 sequences is like no other.
ids, labels = samples("seq", 900, 40)
labels[-60:] = 40 + np.arange(60)
truth.update(zip(ids, labels, strict=True))
is_hit = (labels[:, None] == labels) & (rng.random((900, 900)) < 0.7) | np.eye(900, dtype=bool)
bits = np.where(np.eye(900), 600, rng.uniform(150, 400, is_hit.shape)).round(1)
is_new = np.arange(900) % 10 == 0
for name, queries in (("hits.m8", ~is_new), ("new-hits.m8", is_new)):
    pairs = np.argwhere(is_hit & queries[:, None] & ~is_new)
    alignment = 45.0, 300, 160, 2, 1, 300, 1, 300, 1e-40
    Path(name).write_text(lines((ids[i], ids[j], *alignment, bits[i, j]) for i, j in pairs))
np.savetxt("new.txt", ids[is_new], "%s")

ids, labels = samples("protein", 600, 4)
views = {name: points(labels, 10) for name in ("sequence", "structure")}
views["noise"] = rng.standard_normal((len(ids), 10))
np.savez("similarities.npz", **{n: np.exp(-cdist(X, X) / 5) for n, X in views.items()})
np.savetxt("proteins.txt", ids, "%s")

# Each of five cell types expresses its own 20 genes more. Each sample shifts every gene a little.
rates = rng.gamma(1, 0.5, 600) * (1 + 9 * (np.arange(600) // 20 == np.arange(5)[:, None]))
for name in ("control", "treated"):
    ids, labels = samples(name[0].upper(), 700, 5)
    counts = rng.poisson(rates[labels] * rng.lognormal(0, 0.3, 600))
    Path(name).mkdir()
    with gzip.open(f"{name}/matrix.mtx.gz", "wb") as file:
        mmwrite(file, csr_array(counts.T))
    genes = ((f"G{g:04}", f"gene{g}", "Gene Expression") for g in range(600))
    for part, rows in (("barcodes", zip(ids)), ("features", genes)):
        Path(name, f"{part}.tsv.gz").write_bytes(gzip.compress(lines(rows).encode()))

ids, labels = samples("patient", 300, 3)
for name, measured in (("rna", slice(0, 270)), ("methylation", slice(60, 300))):
    values = points(labels, 40)[measured].round(3)
    rows = ((f"gene{g}", *column) for g, column in enumerate(values.T))
    Path(f"{name}.tsv").write_text(lines([("gene", *ids[measured]), *rows]))

ids, labels = samples("document", 3000, 23)
vectors = points(labels, 128).astype(np.float32)
np.save("embeddings.npy", vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
np.savetxt("documents.txt", ids, "%s")
subjects = (
    "refunds parcels passwords invoices flights hotels printers visas pensions recipes bicycles "
    "gardens taxes vaccines trains batteries concerts mortgages cameras libraries bees tides owls"
)
openings = rng.choice(["A question about", "Help with", "News of", "Trouble with"], len(ids))
titles = map("{} {}".format, openings, np.take(subjects.split(), labels))
Path("documents.tsv").write_text(lines([("id", "title"), *zip(ids, titles, strict=True)]))

Path("truth.tsv").write_text(lines([("id", "group"), *truth.items()]))
