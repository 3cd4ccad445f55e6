"""What a model says of its uncertainty."""

import functools
from collections.abc import Iterable
from functools import partial
from typing import Any

from gramfit._devices import HOST, no_gradient
from gramfit._inputs.options import check_integer
from gramfit._model import inference
from gramfit._model.fitted import Fitted
from gramfit._model.publishing import labelled, per_problem
from gramfit._model.rendering import Report
from gramfit._model.report import make_report
from gramfit._model.results import Results
from gramfit._model.table import make_table
from gramfit._model.wald import terms_named, wald_test
from gramfit._types import Array, Data


class Statistics(Results):
    """A `Model`'s errors, tests and tables, which need no rows."""

    @functools.cached_property
    def r2(self) -> Array:
        """Weighted R² on the fitted rows: (...). It is about 0 if the terms span no constant."""
        return self._statistic(
            lambda f: inference.explained_share(f.solution.rss, f.solution.tss, f.bk)
        )

    @functools.cached_property
    def residual_std(self) -> Array:
        """The noise of a row of weight 1, as sqrt(rss / dof), or Huber's scale: (...)."""
        return self._statistic(inference.residual_std)

    @functools.cached_property
    def stderr(self) -> Array:
        """The standard error of each coefficient, or NaN where it has none: (..., terms)."""
        return self._statistic(lambda f: inference.standard_errors(f)[1:, :], "term")

    @functools.cached_property
    def intercept_stderr(self) -> Array:
        """The standard error of the intercept, or NaN where it has none: (...)."""
        return self._statistic(lambda f: inference.standard_errors(f)[0, :])

    @functools.cached_property
    def pvalues(self) -> Array:
        """The two-sided p-value of each coefficient: (..., terms)."""
        return self._statistic(lambda fitted: inference.p_values(fitted)[1:, :], "term")

    @functools.cached_property
    def intercept_pvalue(self) -> Array:
        """The two-sided p-value of the intercept: (...)."""
        return self._statistic(lambda fitted: inference.p_values(fitted)[0, :])

    @functools.cached_property
    def cov(self) -> Array:
        """The covariance of the intercept, if one was fitted, and then `coef`: (..., p, p)."""
        return self._statistic(inference.covariance, "row", "column")

    @functools.cached_property
    def rss(self) -> Array:
        """The weighted residual sum of squares, which is chi-square for known errors: (...)."""
        return self._statistic(inference.residual_squares_of)

    @functools.cached_property
    def dof(self) -> Array:
        """The residual degrees of freedom, `n_obs - rank`: (...)."""
        return self._result(lambda fitted: fitted.solution.n_obs - fitted.solution.rank)

    @functools.cached_property
    def aic(self) -> Array:
        """Akaike's criterion, as statsmodels gives it, or NaN with a ridge: (...)."""
        return self._statistic(partial(inference.information_criterion, bayesian=False))

    @functools.cached_property
    def bic(self) -> Array:
        """The Bayesian information criterion, likewise: (...)."""
        return self._statistic(partial(inference.information_criterion, bayesian=True))

    def conf_int(self, level: float = 0.95) -> Array:
        """Return a confidence interval for each coefficient.

        Parameters
        ----------
        level : float, default 0.95
            The coverage, between 0 and 1.

        Returns
        -------
        array, shape (..., terms, 2)
            The lower and upper ends.

        Examples
        --------
        >>> import gramfit as gf
        >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
        >>> model.conf_int(0.9).round(2)
        array([[0.96, 3.44]])
        """

        def ends(fitted: Fitted) -> Array:
            coef = inference.reported_coefficients(fitted)[1:, :]
            half = inference.quantile(fitted, level) * inference.standard_errors(fitted)[1:, :]
            return fitted.bk.xp.stack([coef - half, coef + half], axis=1)

        return self._statistic(ends, "term", "end")

    def test(self, terms: Iterable[Any] | str) -> tuple[Array, Array]:
        """Test that several coefficients are all 0, with the model's kind of errors.

        Parameters
        ----------
        terms : names
            Terms, "intercept", or columns. A column stands for every term that holds it, and
            a tuple in the list for one product. Dropped terms are left out.

        Returns
        -------
        statistic, pvalue : array, shape (...)
            Wald's F. It is NaN if the residuals cannot estimate the covariance of these terms, as
            with too few clusters.

        Examples
        --------
        >>> import gramfit as gf
        >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
        >>> print(*(part.round(3) for part in model.test(["x0"])))
        26.889 0.035
        """
        fitted, tested = self._fitted, terms_named(self._fitted, terms)
        with HOST.scope():
            statistic, pvalue, *_ = wald_test(fitted.on(HOST), tested)
        if fitted.bk.tracks_gradient:
            raise no_gradient("a model's statistics")

        def result(values: Any) -> Array:
            with fitted.bk.scope():
                values = fitted.bk.constant(values)
            return labelled(per_problem(values, fitted.batch, fitted.bk), fitted, fitted.dims)

        return result(statistic), result(pvalue)

    def table(self, level: float = 0.95) -> Data:
        """Return the coefficients and their statistics as a data frame.

        Parameters
        ----------
        level : float, default 0.95
            The coverage of the intervals.

        Returns
        -------
        frame, shape (problems * coefficients, keys + 7)
            Of the library that the fit was given, or else pandas. The keys of a batch come
            first, then term, coef, stderr, t, pvalue, lower and upper.

        Examples
        --------
        >>> import gramfit as gf
        >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
        >>> model.table()[["term", "coef"]]
                term  coef
        0  intercept   0.7
        1         x0   2.2
        """
        return make_table(self._fitted, level)

    def summary(self, max_terms: int | None = 60) -> Report:
        """Return a report of the coefficients and their statistics.

        Parameters
        ----------
        max_terms : int or None, default 60
            The most rows for one problem, or None for all. To keep within it, the levels of
            categories are folded into one row each before anything else is hidden.

        Returns
        -------
        str
            Text for a terminal, which a notebook shows as HTML. For more than four problems it
            gives the spread across them.

        Examples
        --------
        >>> import gramfit as gf
        >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
        >>> model.summary().splitlines()[0]
        'Least squares of degree 1'
        """
        return make_report(
            self._fitted, None if max_terms is None else check_integer("max_terms", max_terms, 1)
        )
