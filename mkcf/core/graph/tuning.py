"""Every tuned constant between the lists and the labels. docs/defaults.md describes their steps."""

# The graph

# An edge gains weight for being short, up to this factor. Otherwise copies would outweigh all else.
MOST_GAIN = 30
# The gain is raised to this power in a lone matrix of pairs, whose values often define its classes.
PAIRWISE_POWER = 2
# Groups are plainly apart if no listed pair is between some length and this many times that length.
PLAIN_GAP = 2.2
# The share of the spanning forest that must lie below such a gap. Its shortest links vary widely.
PLAIN_SHARE = 1 / 3
# What the nearest pair of two groups weighs if no list holds it, where a whole list weighs 1.
BRIDGE_WEIGHT = 0.1
# Arrays are added at this power, so that an edge on which they agree outweighs its parts.
AGREEMENT_POWER = 2 / 3
# Two arrays are related if the share of edges on which they agree beats chance by this much, and by
# this many standard errors.
LEAST_AGREEMENT = 0.01
STANDARD_ERRORS = 5

# The tree

# A graph of this many edges is large: it gets fewer, coarser rounds of merges, and fewer halvings.
MANY_EDGES = 2**22
# A merge may be weaker than the best one of its ends by this factor, in small and in large graphs.
TOLERANCES = (1.01, 4)

# Its cuts

# A speck is no cluster unless it stands apart. It has under the first share of the mean cluster, or
# under the second times the root of that mean.
SPECK = (0.05, 0.5)
# A cluster is worth this many pieces. A lopsided cut is made again from so many, and a group that
# stands apart yields to a real border if it is smaller than one.
PIECES = 4
# The deepest valleys in one cloud, by the spread of the degrees: in 2 and in about 15 dimensions.
CHANCE_DEPTH = {0.12: 1.4, 0.4: 0.6}
# The splits that are tested for a valley before a group is taken for one cloud.
TESTED = 8

# Its levels

# The numbers of clusters that are judged grow by about this factor.
LEVEL_STEP = 1.15
# How well the halves of one cloud agree: at least the first, or the second over the root of a
# cluster's size plus the third over the squared spread of the degrees.
CHANCE_STABILITY = (0.15, 0.5, 0.008)
# Merit falls with this power of the number of clusters.
THRIFT = 0.05
# The votes that a level gets are multiplied by its own vote to this power.
OWN_VOTE = 1 / 3
# A choice is clear if its halves agree this well, and no other level has this share of its merit.
CLEAR = 0.85
# Two levels differ if one has this many times the clusters of the other.
DIFFERENT = 1.5

# SMKCF

# A smaller cluster is left as the tree made it.
LEAST_REFINED = 5
# The clusters in which a sample can have a share at once, among many samples and among few.
SHARES = (4, 16)
