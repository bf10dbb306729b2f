"""The visible-device variables, read as the runtimes read them."""

import re
from collections.abc import Mapping, Sequence

from commtune.node.machine import Concern, Gpu

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


def filters_in_force(environ: Mapping[str, str], vendor: str = "amd") -> dict[str, str]:
    """In the order applied. An empty value hides every GPU, except in HIP, where it is unset."""
    if vendor == "nvidia":
        names = [CUDA] if CUDA in environ else []
    else:
        names = [ROCR] if ROCR in environ else []
        names += [name for name in (HIP, CUDA) if environ.get(name)][:1]
    return {name: environ[name] for name in names}


def apply_filters(
    gpus: Sequence[Gpu], filters: Mapping[str, str]
) -> tuple[list[Gpu], list[Concern]]:
    """The GPUs that are left, in their new order, and what the user should know of the rest."""
    left, concerns = list(gpus), []
    for name, value in filters.items():
        chosen: list[int] = []
        for token in value.split(",") if value else []:
            # ROCr ends the list at a repeat. HIP skips a repeat, and takes no spaces.
            index = _index(token.strip() if name == ROCR else token, left)
            if index is None or (name == ROCR and index in chosen):
                if token:
                    problem = (
                        f"{name}={value} is ignored from {token!r} on, "
                        f"which names no further one of the {len(left)} GPUs before it"
                    )
                    fix = f"list each GPU once, without spaces, counting from 0 after {ROCR}"
                    concerns.append(Concern(problem, fix))
                break
            if index not in chosen:
                chosen.append(index)
        if len(chosen) < len(left):
            problem = f"{name}={value} leaves {len(chosen)} of {len(left)} GPUs visible"
            concerns.append(Concern(problem, f"unset {name} to measure the whole node"))
        left = [left[index] for index in chosen]
    return left, concerns


def _index(token: str, gpus: Sequence[Gpu]) -> int | None:
    if re.fullmatch(r"0|[1-9]\d{0,5}", token, re.ASCII):
        return int(token) if int(token) < len(gpus) else None
    matches = [
        i for i, gpu in enumerate(gpus) if (gpu.uuid or "").lower().startswith(token.lower())
    ]
    return matches[0] if len(matches) == 1 and len(token) > len("GPU-") else None
