"""The file that says whose a checkpoint folder is."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxlik.engine.environment import environment
from jaxlik.engine.files import UNFINISHED, new_file
from jaxlik.engine.job import DATA, ESTIMATE
from jaxlik.engine.seeds import Seed, draw_seed, seed_from_json, seed_to_json, seed_words
from jaxlik.errors import InputError

FORMAT = 1
NAME = "jaxlik-checkpoint.json"


@dataclass(frozen=True)
class Manifest:
    """The seed and the jobs that a folder belongs to."""

    folder: Path
    seed: Seed
    jobs: list[dict[str, str]]
    sequence: bool  # the folder holds no pieces, only the checkpoints of several runs
    environment: dict[str, str]  # where `jobs` were fingerprinted

    @classmethod
    def open(
        cls,
        folder: Path,
        seed: Seed | None,
        fingerprints: Sequence[Mapping[str, str]],
        *,
        sequence: bool = False,
    ) -> "Manifest":
        """Claim a new or empty folder, or check that a used one belongs to this run.

        In another environment the same code has another fingerprint. Then only the seed and the
        data are checked here, and `Checkpoint` checks the rest by the results.
        """
        jobs, here = [dict(job) for job in fingerprints], environment()
        if not _is_checkpoint(folder):
            cls(folder, draw_seed() if seed is None else seed, jobs, sequence, here).write()
        found = cls._read(folder)  # another process may have been first
        wanted = cls(folder, found.seed if seed is None else seed, jobs, sequence, here)
        if differences := wanted._differences(found):
            raise refusal(folder, f"belongs to another run, which differs in {differences}")
        return replace(found, seed=wanted.seed)

    def write(self) -> None:
        """Put the manifest in its folder, unless one is there."""
        if not (self.folder / NAME).exists():
            record = {
                "format": FORMAT,
                "seed": seed_to_json(self.seed),
                "jobs": self.jobs,
                "sequence": self.sequence,
                "environment": self.environment,
            }
            with new_file(self.folder / NAME) as file:
                file.write(json.dumps(record, indent=2).encode() + b"\n")

    def owner(self, job: int) -> str:
        """The digest that ties a piece to this seed and job."""
        return self._digest(self.jobs[job])

    def writer(self, fingerprint: Mapping[str, str]) -> str:
        """The digest of a job as computed here. Elsewhere even the same code may draw otherwise."""
        return self._digest(dict(fingerprint), environment())

    def _digest(self, *parts: dict[str, str]) -> str:
        identity = [seed_words(self.seed).tolist(), *parts]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()

    @classmethod
    def _read(cls, folder: Path) -> "Manifest":
        try:
            record: Any = json.loads((folder / NAME).read_bytes())
            if record["format"] == FORMAT:
                seed, jobs = seed_from_json(record["seed"]), [dict(job) for job in record["jobs"]]
                return cls(folder, seed, jobs, record["sequence"], record["environment"])
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            raise refusal(folder, f"has a damaged {NAME}") from error
        raise refusal(
            folder,
            f"has format {record['format']}, and this release reads format {FORMAT}: upgrade "
            "jaxlik to resume it",
        )

    def _differences(self, found: "Manifest") -> str:
        if self.sequence != found.sequence:
            return "the kind of analysis"
        names = {
            name
            for ours, theirs in zip(self.jobs, found.jobs, strict=False)
            for name in ours.keys() | theirs.keys()
            if ours.get(name) != theirs.get(name) and name != ESTIMATE
        }
        differences = sorted(names if self.environment == found.environment else names & {DATA})
        if len(self.jobs) != len(found.jobs):
            differences.append(f"the number of scenarios (it has {len(found.jobs)})")
        if (seed_words(self.seed) != seed_words(found.seed)).any():
            differences.append(f"seed (it has {seed_to_json(found.seed)}; seed=None takes that up)")
        return ", ".join(differences)


def _is_checkpoint(folder: Path) -> bool:
    """True for a checkpoint and False for a place free to become one. Anything else is refused."""
    try:
        names = {path.name for path in folder.iterdir()}
    except FileNotFoundError:
        return False
    except NotADirectoryError:
        raise refusal(folder, "is a file, or lies under one") from None
    if NAME in names:
        return True
    if any(not name.startswith(UNFINISHED) and name != ".DS_Store" for name in names):
        raise refusal(folder, f"holds other files and no {NAME}")
    return False


def refusal(folder: Path, reason: str) -> InputError:
    """The error for a folder that cannot be used."""
    return InputError(
        f"The checkpoint {folder} {reason}. It is left untouched. To start afresh, pass a new or "
        "empty folder as checkpoint."
    )
