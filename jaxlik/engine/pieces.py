"""A piece: one file of a checkpoint, with the results of some replicates of one job."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxlik.engine.files import new_file
from jaxlik.engine.job import Outputs


@dataclass(frozen=True)
class Piece:
    """Levels and outputs for some indices, which are in increasing order.

    Attributes:
        writer: The digest of the call and the environment that computed them.
    """

    writer: str
    indices: np.ndarray
    levels: np.ndarray
    outputs: Outputs

    def write(self, path: Path, owner: str) -> None:
        """Save as an uncompressed `.npz`, in which every member has a CRC-32."""
        gaps = np.flatnonzero(np.diff(self.indices) != 1)
        starts, lasts = self.indices[np.r_[0, gaps + 1]], self.indices[np.r_[gaps, -1]]
        members: dict = {
            "owner": np.array(owner),
            "writer": np.array(self.writer),
            "ranges": np.stack([starts, lasts + 1], axis=1),
            "levels": self.levels,
            "names": np.array(list(self.outputs), dtype=str),
            **{f"output_{number}": values for number, values in enumerate(self.outputs.values())},
        }
        with new_file(path) as file:
            np.savez(file, **members)

    @classmethod
    def read(cls, path: Path, owner: str, count: int) -> "Piece | None":
        """Load the rows below `count`; `None` if there are none, or it is damaged or foreign."""
        try:
            with zipfile.ZipFile(path) as archive:
                if _member(archive, "owner").item() != owner:
                    return None
                writer = _member(archive, "writer").item()
                starts, stops = _member(archive, "ranges").T
                levels = _member(archive, "levels")
                names = _member(archive, "names").tolist()
                outputs = {name: _member(archive, f"output_{n}") for n, name in enumerate(names)}
        except MemoryError:
            raise
        except Exception:  # zipfile has a different exception for each kind of damage
            return None
        lengths = stops - starts
        if any(len(values) != lengths.sum() for values in (levels, *outputs.values())):
            return None
        indices = np.arange(len(levels)) + np.repeat(stops - np.cumsum(lengths), lengths)
        kept = np.searchsorted(indices, count)
        outputs = {name: values[:kept] for name, values in outputs.items()}
        return cls(writer, indices[:kept], levels[:kept], outputs) if kept else None


def _member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Reading a member to its end is what verifies its checksum, and `np.load` may stop short.
    return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
