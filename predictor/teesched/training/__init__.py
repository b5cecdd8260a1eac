"""Fitting and scoring models. Importing this loads numpy and scikit-learn."""

from teesched.training.models import RECIPES, fit, held_out, predict_rows
from teesched.training.scores import Evaluation, constant, error_factor, evaluate
from teesched.training.sources import SHIPPED, published

__all__ = [
    "RECIPES",
    "SHIPPED",
    "Evaluation",
    "constant",
    "error_factor",
    "evaluate",
    "fit",
    "held_out",
    "predict_rows",
    "published",
]
