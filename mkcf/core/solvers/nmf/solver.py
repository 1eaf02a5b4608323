"""Multiplicative updates for Eq. 24, and for every model that leaves some of its terms out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mkcf.core.blocks import ratio, row_dots
from mkcf.core.solvers.nmf.gram import Gram, gram_memory
from mkcf.core.solvers.nmf.laplacian import Laplacian
from mkcf.core.solvers.nmf.matrix import BlockLayout, BlockMatrix, transposed_product
from mkcf.options import Method, NmfOptions
from mkcf.presets import Preset
from mkcf.progress import SILENT, Reporter
from mkcf.spans import length
from mkcf.types import Block, Floats

NUMBERS = ("alpha", "beta", "lambda_", "w1", "w2", "walk_length")


@dataclass(frozen=True)
class Model:
    """The terms of the objective. The defaults give plain NMF (Eq. 1)."""

    robust: bool = False  # the decoder's error in the l2,1 norm (Eq. 3)
    encoder: bool = False
    alpha: float = 0
    w1: float = 1
    w2: float = 0
    walk_length: int = 2
    beta: float = 0
    gamma: float = 0  # the feature term's weight, which is 1 in Eq. 24
    lambda_: float = 0
    frobenius: bool = False  # the feature term of Eq. 56
    reweighting: float = 1 / 2  # Eq. 27 prints 1, which doubles that term's gradient
    exponent: float = 1  # of the ratio in an update: 1/2 in Eq. 35 and 36

    def as_options(self) -> dict[str, float]:
        """The numbers that a user can set, by the names of their flags."""
        return {name.rstrip("_"): getattr(self, name) for name in NUMBERS}


def choose_model(method: Method, preset: Preset, options: NmfOptions) -> Model:
    """The method's terms, with the user's weights where given and the preset's elsewhere."""
    alpha, beta, lambda_ = preset.nmf_weights
    match method:
        case "nmf" | "rnmf":
            return Model(robust=method == "rnmf")
        case "gnmf":
            model = Model(alpha=alpha)
        case _:
            model = Model(
                alpha=alpha,
                w2=1,
                beta=beta,
                gamma=1,
                lambda_=lambda_,
                encoder=options.encoder,
                frobenius=options.feature_norm == "frobenius",
                reweighting=preset.nmf_reweighting,
                exponent=1 / 2,
            )
    given = {name: value for name in NUMBERS if (value := getattr(options, name)) is not None}
    return replace(model, **given)


# A residual's length comes from a difference of squares. Below this share of the row's own length,
# that is rounding noise.
RESOLUTION = 1e-7
# Entries that decay past this become zero, before they are denormal and slow.
NEGLIGIBLE = 1e-100
# If the objective rises, U's update is tried again with these shares of its exponent. The last
# leaves U as it is, and V's update alone cannot raise the objective.
DAMPING = (1, 1 / 2, 1 / 8, 0)


class Terms(NamedTuple):
    """The five terms of Eq. 24, each with its weight."""

    decoder: float
    encoder: float
    graph: float
    features: float
    sparsity: float


@dataclass(frozen=True)
class Iterate:
    """The factors, their objective, and the products that the next update needs."""

    u: Floats
    v: Floats
    terms: Terms
    xv: Floats  # X' G1 V, m x r; G1 = I unless the model is robust
    vv: Floats  # V' G1 V, r x r
    cu: Floats | None  # C U, m x r
    g2: Floats | None  # the diagonal of G2, times gamma
    lv: Floats | None  # L- V, n x r

    @property
    def objective(self) -> float:
        return sum(self.terms)


def solver_memory(samples: int, layout: BlockLayout, concepts: int, threads: int) -> int:
    """Peak bytes, beyond X and the graph."""
    u, v, vv = layout.features * concepts, samples * concepts, concepts**2
    two_iterates = 2 * (3 * u + 2 * v + vv)  # U, X'V and CU; V and L- V; V'V
    gradients, per_sample = 2 * u + 2 * v + 4 * vv, 16 * samples
    block_of_v = max(map(length, layout.spans)) * concepts
    per_thread = 4 * layout.block_entries + 6 * block_of_v + 2 * u + vv
    floats = two_iterates + gradients + per_sample + threads * per_thread
    return 8 * floats + gram_memory(layout.features, threads)


class Solver:
    """Minimises one model's objective on one X, with `graph` as W1.

    Given the number of concepts as `balance_for`, it reads the model's weights as relative.
    """

    def __init__(
        self,
        x: BlockMatrix,
        graph: csr_array | None,
        model: Model,
        balance_for: int | None = None,
        reporter: Reporter = SILENT,
    ) -> None:
        self.x, self.row_squares = x, x.row_squares()
        self.gram = Gram(x, reporter) if model.encoder or model.gamma else None
        self.laplacian = None
        if graph is not None and model.alpha:
            self.laplacian = Laplacian(graph, model.w1, model.w2, model.walk_length, x.pool)
        self.model = self._balance(model, balance_for) if balance_for else model

    def _balance(self, model: Model, concepts: int) -> Model:
        """Read the weights as relative to the data, so that every term grows as |X|_F^2 does.

        U then has no units and V has those of X, whatever the number of samples or neighbours.
        """
        energy = float(self.row_squares.sum())
        degree = float(self.laplacian.plus.mean()) if self.laplacian else 0
        squares = self.gram.row_squares if self.gram else np.zeros(1)
        relations = float(np.sum(squares if model.frobenius else np.sqrt(squares)))
        return replace(
            model,
            alpha=model.alpha / (degree or 1),
            # With unit columns in U, C is about U (V'V) U', and V'V has this mean diagonal.
            beta=model.beta * energy / concepts,
            gamma=model.gamma * energy / (relations or 1),
            # Eq. 22 adds a product for every pair of samples that share a concept.
            lambda_=model.lambda_ * concepts / len(self.row_squares),
        )

    def descend(self, u: Floats, v: Floats) -> Iterator[Iterate]:
        """Algorithm 1: the start, then each iterate, until no update lowers the objective.

        Eq. 35 can overshoot, and is then taken again with a smaller exponent.
        """
        current = self.evaluate(u, v)
        del u, v
        while True:
            yield current
            for damping in DAMPING:
                u = _update(current.u, *self.u_gradient(current), damping * self.model.exponent)
                following = self.evaluate(u, np.empty_like(current.v), update=current)
                if following.objective <= current.objective:
                    break
                del u, following
            else:
                return
            current = following

    def u_gradient(self, at: Iterate) -> tuple[Floats, Floats]:
        """The numerator and denominator of Eq. 35. The gradient is twice their difference."""
        model, u = self.model, at.u
        gain, loss = at.xv * (1 + model.encoder), u @ at.vv
        if self.gram is None or at.cu is None:
            return gain, loss
        if model.encoder:
            loss += at.cu
        if at.g2 is not None:
            g2 = at.g2[:, None]
            gu = g2 * u
            gain += model.beta * (self.gram @ gu)
            gain += model.beta * g2 * at.cu
            loss += u @ (model.beta**2 * (u.T @ gu))
            loss += gu @ (model.beta**2 * (u.T @ u))
        return gain, loss

    def v_gradient(
        self, at: Iterate, rows: slice, xu: Floats, uu: Floats, total: Floats
    ) -> tuple[Floats, Floats]:
        """The numerator and denominator of Eq. 36, for some rows. `total` is V's column sums."""
        model, v = self.model, at.v[rows]
        gain = (1 + model.encoder) * xu + model.lambda_ * v
        loss = v @ uu + model.encoder * v + model.lambda_ * total
        if self.laplacian and at.lv is not None:
            gain += model.alpha * at.lv[rows]
            loss += model.alpha * self.laplacian.plus[rows, None] * v
        return gain, loss

    def evaluate(self, u: Floats, v: Floats, update: Iterate | None = None) -> Iterate:
        """One pass over X. Given an iterate to `update`, it first fills `v` by Eq. 36.

        A row of V needs only its own row of X, so the same visit updates it and adds its share
        to the objective and to the next update of U.
        """
        model, uu = self.model, u.T @ u
        total = (update.v if update else v).sum(axis=0)
        streams_cu = self.gram is not None and self.gram.kept is None

        def visit(rows: slice, block: Block) -> list[Floats]:
            xu = block @ u
            if update:
                gradient = self.v_gradient(update, rows, xu, uu, total)
                v[rows] = _update(update.v[rows], *gradient, model.exponent)
            errors, weighted = self._decode(self.row_squares[rows], xu, uu, v[rows])
            sums = np.array([errors.sum(), np.sum((v[rows] - xu) ** 2) if model.encoder else 0])
            shares = [sums, v[rows].T @ weighted, transposed_product(block, weighted)]
            return [*shares, transposed_product(block, xu)] if streams_cu else shares

        (decoder, encoder), vv, xv, *streamed = self.x.totals(visit)
        cu = streamed[0] if streams_cu else self.gram @ u if self.gram else None
        graph, lv = self._smoothness(v)
        features, g2 = self._relate(u, uu, cu)
        sparsity = model.lambda_ * (np.sum(v.sum(axis=0) ** 2) - np.vdot(v, v))  # Eq. 22
        terms = Terms(*map(float, (decoder, encoder, graph, features, sparsity)))
        return Iterate(u, v, terms, xv, vv, cu, g2, lv)

    def _decode(self, squares: Floats, xu: Floats, uu: Floats, v: Floats) -> tuple[Floats, Floats]:
        """Each sample's error in Eq. 1 or 3, and G1 V (Eq. 5). G1 cancels in V's own update."""
        errors = np.maximum(squares + row_dots(v @ uu - 2 * xu, v), 0)
        if not self.model.robust:
            return errors, v
        lengths, g1 = _reweight(errors, squares)
        return lengths, g1[:, None] * v

    def _smoothness(self, v: Floats) -> tuple[float, Floats | None]:
        """Eq. 18, and L- V."""
        if not self.laplacian:
            return 0, None
        lv = self.laplacian.minus(v)
        trace = np.sum(self.laplacian.plus * row_dots(v, v) - row_dots(v, lv))
        return self.model.alpha * max(trace, 0), lv

    def _relate(self, u: Floats, uu: Floats, cu: Floats | None) -> tuple[float, Floats | None]:
        """Eq. 20 or 19, and G2 (Eq. 27), from the squared rows of C - beta UU', expanded."""
        model = self.model
        if not (model.gamma and self.gram and cu is not None):
            return 0, None
        squares = self.gram.row_squares
        errors = squares + model.beta * (model.beta * row_dots(u @ uu, u) - 2 * row_dots(cu, u))
        errors = np.maximum(errors, 0)
        if model.frobenius:
            return model.gamma * errors.sum(), np.full(len(u), model.gamma)
        lengths, g2 = _reweight(errors, squares)
        return model.gamma * lengths.sum(), model.gamma * model.reweighting * g2


def _reweight(errors: Floats, squares: Floats) -> tuple[Floats, Floats]:
    """The residual's row lengths and their inverses, which stay finite where a row fits exactly."""
    lengths = np.sqrt(np.maximum(errors, RESOLUTION**2 * squares))
    return lengths, ratio(1, lengths)


def _update(factor: Floats, gain: Floats, loss: Floats, exponent: float) -> Floats:
    """factor * (gain / loss) ** exponent, in place of `gain`; an entry with no loss is kept."""
    np.divide(gain, loss, out=gain, where=loss > 0)
    gain[loss <= 0] = 1
    gain **= exponent
    gain *= factor
    gain[gain < NEGLIGIBLE] = 0
    return gain
