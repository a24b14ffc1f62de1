"""Runs a live model's own collections once, in case they do something that export cannot see."""

import copy
from typing import Any

import torch

from sparch._export.config import LookupUse
from sparch._export.golden import Expected, Request
from sparch._export.modules import Collection, Inventory, tensors_of


def eval_copy(module: Any) -> Any:
    """Returns a copy in eval mode that shares the weights.

    The model itself must not run: an id map would learn from these ids, and some modules keep the
    order of the features of their first call for ever.
    """
    if module is None or type(module).__module__.startswith("fbgemm_gpu."):
        return module
    clone = copy.copy(module)
    state = vars(clone)
    state["training"] = False
    state["_modules"] = {name: eval_copy(child) for name, child in module._modules.items()}
    for name in ("_buffers", "_non_persistent_buffers_set"):
        state[name] = state[name].copy()
    if "_eviction_module" in state["_modules"]:  # FBGEMM's op on the CPU only reads.
        state["_modules"]["_eviction_module"] = None
    if "_created_feature_order" in state:
        state |= {"_created_feature_order": [False], "_features_order": []}
    elif "_features_order" in state:
        state["_features_order"] = None
    return clone


def run_torchrec(collection: Collection, request: Request) -> dict[str, torch.Tensor]:
    from torchrec import KeyedJaggedTensor

    names = list(dict.fromkeys(lookup.feature for lookup in collection.lookups))
    bags = [bag for name in names for bag in request.bags[name]]
    ones = {name: [[1.0] * len(bag) for bag in request.bags[name]] for name in names}
    weights = [w for name in names for bag in request.weights.get(name, ones[name]) for w in bag]
    tensors = list(tensors_of(collection.module).values())
    features = KeyedJaggedTensor(
        keys=names,
        values=torch.tensor([id_ for bag in bags for id_ in bag], dtype=torch.int64),
        lengths=torch.tensor([len(bag) for bag in bags]),
        weights=torch.tensor(weights),
    )
    result: Any = eval_copy(collection.module)(features.to(tensors[0].device))
    result = result[0] if isinstance(result, tuple) else result
    if isinstance(result, dict):
        return {key: jagged.values() for key, jagged in result.items()}
    return dict(result.to_dict())


def can_run(collection: Collection) -> bool:
    """Skips plain embeddings, which compute the expected values, and what PyTorch cannot weight."""
    if collection.plain:
        return False
    tensors = tensors_of(collection.module)
    return not any(
        (lookup.weighted or getattr(collection.module, "is_weighted", bool)())
        and lookup.table.format is None
        and (lookup.pooling == "MEAN" or any(t.dtype.itemsize == 2 for t in tensors.values()))
        for lookup in collection.lookups
    )


def cross_check(
    found: Inventory, request: Request, answers: list[tuple[LookupUse, Expected]]
) -> None:
    expected = {
        (use.collection.removesuffix(" (request)").removesuffix(" (candidate)"), use.key): a
        for use, a in answers
    }
    resized = {
        u.lookup.feature
        for u, a in answers
        if a.lengths != list(map(len, request.bags[u.lookup.feature]))
    }
    for collection in filter(can_run, found.collections):
        # TorchRec drops unknown ids rightly only from bags of one.
        drops = (getattr(x.table.id_mapper, "_disable_fallback", False) for x in collection.lookups)
        if any(drops) or any(lookup.feature in resized for lookup in collection.lookups):
            continue
        with torch.no_grad():
            results = run_torchrec(collection, request)
        for lookup in collection.lookups:
            answer = expected[collection.path or "model", lookup.key]
            actual = results[lookup.key].float().cpu()
            # Half-precision modules, and FBGEMM on a GPU, round to as few as 8 bits on the way.
            limit = 2**-7 * answer.magnitudes + 2**-24
            if (
                actual.shape != answer.values.shape
                or ((actual - answer.values).abs() > limit).any()
            ):
                why = f"its result for {lookup.key!r} is not what its config and weights imply"
                raise collection.error(why)
