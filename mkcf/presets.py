"""Everything that `--preset` decides. docs/defaults.md gives the evidence for the default."""

from dataclasses import dataclass

from mkcf.options import Metric, PresetName, Scale


@dataclass(frozen=True)
class Preset:
    name: PresetName
    neighbors: int
    scaling: tuple[Scale, Metric] | None  # None: chosen from the data
    # The SMKCF paper's twelve polynomial and Gaussian kernels, or else three locally scaled ones.
    published_kernels: bool
    # Whether every method starts from a cut of the tree, or else as its paper does.
    starts_from_tree: bool
    smkcf_iterations: int
    nmf_iterations: int
    nmf_neighbors: int | None  # None: as many as the kernels have
    nmf_weights: tuple[float, float, float]  # alpha, beta, lambda
    nmf_reweighting: float  # the factor in Eq. 27 of ASNMF-SRP
    # Whether the NMF methods split signed features and balance the views, or take X as it is.
    prepares_features: bool


DEFAULT = Preset(
    name="default",
    neighbors=20,
    scaling=None,
    published_kernels=False,
    starts_from_tree=True,
    smkcf_iterations=20,
    nmf_iterations=20,
    nmf_neighbors=None,
    nmf_weights=(300, 1, 10),
    nmf_reweighting=1 / 2,
    prepares_features=True,
)
PAPER = Preset(
    name="paper",
    neighbors=10,
    scaling=("unit", "euclidean"),
    published_kernels=True,
    starts_from_tree=False,
    smkcf_iterations=100,
    nmf_iterations=500,
    nmf_neighbors=7,
    nmf_weights=(100, 100, 0.001),  # the paper tunes them for each set; these lie amid its choices
    nmf_reweighting=1,
    prepares_features=False,
)
PRESETS = {preset.name: preset for preset in (DEFAULT, PAPER)}
