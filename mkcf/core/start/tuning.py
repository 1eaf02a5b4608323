"""The start's tuned constants, each with its reason. docs/defaults.md describes their steps."""

from typing import NamedTuple


class Tuning(NamedTuple):
    # Weighing. Two arrays are related if their agreement is this many standard errors...
    standard_errors: float = 5
    # ...and this large, since on many samples the faintest dependence is significant.
    least_agreement: float = 0.01

    # Repair. A component under this share of the mean cluster is small.
    small: float = 0.25
    # A community that keeps this share of its weight inside is as good as a component.
    sealed: float = 0.98
    # The weight of an edge that should count only where no other does, as a share. It is about
    # what crosses between clusters that touch.
    weak_link: float = 0.05
    # A component's bridges go to at most this many communities, within `reach` times the squared
    # distance of the nearest.
    bridges: int = 10
    reach: float = 2
    # The copies of a row that fill its narrowest kernel, and most of its widest.
    few_copies: int = 6
    many_copies: int = 16
    # Shares of the samples in duplicate groups. Under the first, they are left as they are. From
    # the second, too little of the graph is sound, and every community is treated as a group.
    least_duplicated: float = 0.1
    most_duplicated: float = 0.6

    # Partitions. Each restart gives two; twice as many gained nothing.
    restarts: int = 4
    # A group under this share of the mean cluster is merged, unless it stands apart.
    outlying: float = 0.05
    # Between these cuts clusters touch, but few edges are noise. The weights are then squared,
    # which favours the nearest neighbours and holds long, thin clusters together.
    clean_cut: float = 0.01
    noisy_cut: float = 0.05
    # A partition's votes fall with this power of its cut. On a noisy graph all cuts are alike and
    # all partitions count. On a clean one, the one that found the gaps outvotes the rest.
    voting_power: float = 4

    # Small clusters. The default of --min-size: a smaller group cannot fill the narrowest kernel.
    min_size: int = 5
    # A group with fewer samples than a list must list outsiders, so it is no component. It stands
    # apart if outsiders give it under this share of a list's weight for each of its samples...
    listed: float = 0.01
    # ...and its cut is under this share of the median community's.
    leaving: float = 1 / 3
    # The least share of a cluster that must change sides for its border to be arbitrary.
    wavering: float = 0.15

    # The number of clusters. Each halving of the samples costs two partitions for each candidate.
    halvings: int = 2
    # Halves of one round cloud agree by chance: more so in few dimensions, where the degrees vary
    # little. Their ARI times the degrees' spread stayed under this, in 1 to 50 dimensions.
    chance: float = 0.065
    most_chance: float = 0.7
    # Of the highest modularity. Finer partitions near single neighbourhoods, which replicate too.
    near_peak: float = 0.85


TUNING = Tuning()
