"""The recipe of Akram et al.: least squares on a second-degree polynomial of five features."""

from typing import Any

import numpy as np
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from teesched.training.design import Design, Floats, Mask, matrix


def features(design: Design) -> Floats:
    """Return the five features, with NaN for what was not measured."""
    return matrix(design.core.paper_features(), 5)


def _means(x: Floats) -> Floats:
    means: Floats = np.nansum(x, axis=0) / np.maximum(1, np.isfinite(x).sum(axis=0))
    return means


def least_squares(x: Floats, slowdown: Floats) -> Pipeline:
    """Fit the recipe. A missing feature takes its mean."""
    steps = StandardScaler(), PolynomialFeatures(2), LinearRegression(fit_intercept=False)
    return make_pipeline(*steps).fit(np.where(np.isnan(x), _means(x), x), slowdown)


def predict(pipeline: Pipeline, x: Floats) -> Floats:
    """Return slowdowns as the recipe gives them, which may be negative."""
    return np.asarray(pipeline.predict(np.where(np.isnan(x), pipeline[0].mean_, x)))


def held_out(design: Design, rows: Mask) -> Floats:
    """Predict each of `rows` from the others outside its fold; NaN where there are none."""
    x, slowdown = features(design), np.exp(design.log_slowdown)
    predicted = np.full(len(x), np.nan)
    for fold in np.unique(design.fold[rows]):
        out = design.fold == fold
        if (rest := rows & ~out).any():
            predicted[rows & out] = predict(least_squares(x[rest], slowdown[rest]), x[rows & out])
    return predicted[rows]


def fit(design: Design, rows: Mask) -> dict[str, Any]:
    """Return the `paper` part of a fit, with an interval from its held-out errors."""
    pipeline = least_squares(features(design)[rows], np.exp(design.log_slowdown[rows]))
    tested = rows & design.sampled
    residual = design.log_slowdown[tested] - np.log(np.clip(held_out(design, tested), 1, 1e5))
    low, high = np.quantile(residual, [0.05, 0.95]) if np.isfinite(residual).any() else (-1, 1)
    return {
        "mean": pipeline[0].mean_.tolist(),
        "scale": np.maximum(pipeline[0].scale_, 1e-20).tolist(),
        "coefficients": pipeline[-1].coef_.tolist(),
        "half_widths": [max(0.0, -float(low)), max(0.0, float(high))],
    }
