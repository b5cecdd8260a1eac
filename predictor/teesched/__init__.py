"""Predict what a trusted execution environment would cost a job.

>>> import teesched
>>> forecast = teesched.predict(mem="8G", cpus=4, time="2:00:00", level="enclave")
>>> forecast.decision.platform
'sgx2'

`teesched.training` fits and scores models.
"""

from pkgutil import extend_path

from teesched._core import TeeschedError, __version__
from teesched.api import (
    Cause,
    Decision,
    Forecast,
    Interval,
    Note,
    Prediction,
    columns,
    predict,
    predict_table,
)

# In a checkout, the command and the administrator's tools are in cli/teesched.
__path__ = extend_path(__path__, __name__)

__all__ = [
    "Cause",
    "Decision",
    "Forecast",
    "Interval",
    "Note",
    "Prediction",
    "TeeschedError",
    "__version__",
    "columns",
    "predict",
    "predict_table",
]
