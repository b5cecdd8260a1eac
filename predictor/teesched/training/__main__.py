"""`python -m teesched.training MODEL PLOT`: rebuild the shipped model and the model card's plot."""

import hashlib
import sys
from pathlib import Path

from teesched import userfiles
from teesched.training import Evaluation, evaluate, models, plot, sources


def shipped_text(evaluation: Evaluation) -> str:
    """Return the model of the published rows, with the digests of its data and its scores."""
    files = sorted(
        [
            *sources.DATA.glob("measurements/*.csv"),
            *sources.DATA.glob("profiles/*.json"),
            *sources.DATA.glob("profiles/*.csv"),
        ]
    )
    provenance = {
        "recipe": "causes",
        "published_rows": len(sources.published()),
        "sha256": {
            str(file.relative_to(sources.DATA)): hashlib.sha256(file.read_bytes()).hexdigest()
            for file in files
        },
    }
    return models.to_text(
        "published",
        None,
        provenance=provenance,
        scores={"published": models.rounded(evaluation.report(), digits=4)},
        tees=evaluation.fits,
        platforms=[],
    )


if __name__ == "__main__":
    model_path, plot_path = map(Path, sys.argv[1:])
    result = evaluate()
    userfiles.write(model_path, shipped_text(result).encode())
    plot.draw(result, plot_path)
