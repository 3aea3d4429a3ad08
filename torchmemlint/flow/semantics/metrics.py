"""What torchmetrics' own metrics do. Tests hold these tables against torchmetrics 1.9."""

from __future__ import annotations

from torchmemlint.flow.semantics import tensors
from torchmemlint.flow.state.graph import Link
from torchmemlint.flow.state.run import Run
from torchmemlint.flow.state.values import NONE, Arguments, Data, Role, Size, Value, contents
from torchmemlint.syntax.outline import last_name

_DIFFERENTIABLE = (
    *("error", "signalnoiseratio", "signaldistortionratio", "structuralsimilarity", "cosinesimilarity", "r2score"),
    *("pearsoncorrcoef", "concordancecorrcoef", "explainedvariance", "kldivergence", "hingeloss", "totalvariation"),
    *("spectralanglemapper", "universalimagequalityindex", "psnr", "ssim"),
)
_NOT_DIFFERENTIABLE = ("calibrationerror", "errorrate", "coverageerror")
"""Parts of names, in small letters and without underscores, so that they cover classes and functions alike."""

_KEEP_THEIR_INPUTS = (
    *("AUROC", "AveragePrecision", "CalibrationError", "PrecisionRecallCurve", "ROC", "LogAUC", "EER", "CatMetric"),
    *("SpearmanCorrCoef", "KendallRankCorrCoef", "CosineSimilarity", "KernelInceptionDistance", "InceptionScore"),
    *("SpectralDistortionIndex", "SpatialDistortionIndex", "RelativeAverageSpectralError", "MutualInfoScore"),
    *("ErrorRelativeGlobalDimensionlessSynthesis", "RandScore"),
)


def is_differentiable(dotted: str) -> bool:
    name = last_name(dotted).lower().replace("_", "")
    return any(part in name for part in _DIFFERENTIABLE) and not any(part in name for part in _NOT_DIFFERENTIABLE)


def keeps_its_inputs(dotted: str) -> bool:
    """Whether its state is a list with an entry for each batch."""
    name = last_name(dotted)
    return name.startswith("Retrieval") or (name.endswith(_KEEP_THEIR_INPUTS) and "Ranking" not in name)


def call(run: Run, dotted: str, arguments: Arguments) -> Value:
    """Of a class or a function of the package."""
    if last_name(dotted)[:1].isupper():
        members = (data.origin for value in arguments.values for data in contents(value) if data.role is Role.METRIC)
        if last_name(dotted) == "MetricCollection":
            dotted = next(filter(keeps_its_inputs, members), dotted)
        is_binned = "thresholds" in arguments.keywords  # Then its state has a fixed size.
        return run.data(run.place(arguments.call), role=Role.METRIC, origin=f"{dotted}{'.binned' * is_binned}")
    return score(run, dotted, arguments)


def score(run: Run, dotted: str, arguments: Arguments) -> Data:
    link = Link.SAVING if is_differentiable(dotted) else None
    if link is None and "functional" in dotted:
        run.escape(arguments.values, is_likely_pure=True)
    size = Size.UNKNOWN if "pairwise" in dotted else Size.SCALAR
    return tensors.derive(run, arguments.values, link, arguments.call, size, is_tensor=True)


def call_method(run: Run, metric: Data, name: str, arguments: Arguments) -> Value:
    if name in ("forward", "__call__"):
        return score(run, metric.origin, arguments)
    if name in ("to", "cuda", "cpu", "clone", "eval", "train"):
        return metric
    if name == "reset":
        metric.releases.append(run.place(arguments.call))
    return tensors.derive(run, [], None, arguments.call, Size.SCALAR) if name == "compute" else NONE
