"""A program as a trace, and as dump files that a test can edit before they are judged."""

import davsim
from campaign.programs import Program, tcg_call
from campaign.recording import record
from davsim.jobs.cases import attempt_case
from support.dump_files import write


def tcg_calls(*seeds):
    """A program with one T-CG call for each seed. Each has four files: L2, L0, L0, L2."""
    return lambda device: [tcg_call(device, seed) for seed in seeds]


def one_call(op, attrs=None, **tensors):
    """A program with one call on generated data. A tensor is given as in a case file."""
    case = davsim.parse_case({"op": op, "tensors": tensors, "attrs": attrs})
    return lambda device: attempt_case(device, case)


def outputs_only(files):
    return [each for each in files if each.side == "output"]


def on_device(device, files):
    return [each.but(device=device) for each in files]


def calls(files, *numbers):
    return [each for each in files if each.call in numbers]


def without(files, *places):
    return [each for place, each in enumerate(files) if place not in places]


def edited(files, place, payload=0, **fields):
    """With other fields in one payload of one file."""
    new = list(files)
    new[place] = files[place].with_payload(payload, files[place].payloads[payload].but(**fields))
    return new


def flipped(files, place, payload=0):
    right = files[place].payloads[payload]
    return edited(files, place, payload, data=right.spoiled(right.live[0]).data)


def later(files, calls=0):
    return [each.but(time=each.time + 10**6, call=each.call + calls) for each in files]


class Sides:
    """Each method gives the exit status of one pair of sides, and leaves the result in `last`."""

    def __init__(self, folder, run):
        self.folder, self._dumps, program = folder, 0, Program("test", run)
        self.trace, self.digests = folder / "trace", folder / "digests"
        self.files = record(program, self.trace).files
        record(program, self.digests, digest_only=True)

    def dump(self, files):
        self._dumps += 1
        folder = self.folder / f"dump{self._dumps}"
        for each in files:
            write(folder / each.path, each.bytes)
        return folder

    def _status(self, result):
        self.last = result
        return result.exit_status

    def verify(self, files):
        return self._status(davsim.verify(self.dump(files)))

    def by_trace(self, files):
        return self._status(davsim.compare_files(self.trace, self.dump(files)))

    def by_digests(self, files):
        return self._status(davsim.compare_files(self.digests, self.dump(files)))

    def two_dumps(self, first, second):
        return self._status(davsim.compare_files(self.dump(first), self.dump(second)))

    def both_orders(self, one, other):
        return self.two_dumps(one, other), self.two_dumps(other, one)

    def everywhere(self, files):
        """The statuses that `verify`, both traces and the untouched dump give, as a set."""
        alone = {self.verify(files), self.by_trace(files), self.by_digests(files)}
        return alone | set(self.both_orders(self.files, files))
