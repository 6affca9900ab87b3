"""Measures one case: checks each rival's result, then times them together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from .cases import Case
from .check import Judge
from .contenders import PEERS, Contender, copy
from .results import LIMIT, OURS, Measurement, Result
from .timing import Entrant, Time, race_until_steady, rotation
from .workload import Workload


class WrongResult(Exception):
    """warpnorm's result is outside its tolerance."""


def measure(
    case: Case, modes: Sequence[str], peers: Sequence[str], seconds: float, patience: float
) -> Iterator[Result]:
    forward = Workload.forward(case)
    for mode in (mode for mode in modes if mode in case.op.modes):
        workload = forward if mode == "forward" else forward.with_backward(case)
        yield measure_mode(case, mode, workload, peers, seconds, patience)


def measure_mode(
    case: Case, mode: str, workload: Workload, peers: Sequence[str], seconds: float, patience: float
) -> Result:
    bytes_moved = case.bytes_moved(mode)
    result = Result(
        case.op.name, case.op.family, case.shape, case.dtype, case.layout, mode, bytes_moved
    )
    judge = Judge(case, workload)
    sets = [workload, *(workload.clone() for _ in range(rotation(case.device, bytes_moved) - 1))]
    entrants = {LIMIT: Entrant([copy(bytes_moved, case.device) for _ in sets])}
    errors: dict[str, float] = {}

    def enter(name: str, contender: Contender) -> None:
        own = [each.clone() for each in sets] if contender.overwrites_inputs else sets
        calls = [each.bind(contender.function) for each in own]
        errors[name] = judge.error(contender.function, own[0])
        entrants[name] = Entrant(calls, contender.own_threads)

    enter(OURS, Contender(case.op.ours))
    allowed = judge.tolerance
    if not errors[OURS] <= allowed:
        raise WrongResult(f"{result.label}: error {errors[OURS]:.2g}, allowed {allowed:.2g}")
    for name in peers:
        try:
            if contender := PEERS[name].enter(case, mode):
                enter(name, contender)
        except Exception as failure:  # such as a width that the peer refuses
            reason = str(failure).strip().partition("\n")[0]
            result.failures[name] = f"{type(failure).__name__}: {reason}"

    def timed(times: dict[str, Time]) -> Result:
        measurements = {
            name: Measurement(time.seconds, time.host_seconds, time.noise, errors.get(name, 0.0))
            for name, time in times.items()
        }
        return replace(result, times=measurements)

    return timed(
        race_until_steady(entrants, case.device, seconds, patience, lambda t: timed(t).noise)
    )
