"""The data of an offline run. Formats 1 and 2 read other tools' episodes directly, and today's scripts do not."""

import io
from collections.abc import Sequence
from pathlib import Path
from zipfile import ZipFile

from common import UserError
from solorl_tasks.episodes import checksum_of
from solorl_tools.foreign_episodes import Source
from solorl_tools.import_episodes import imported_files
from solorl_tools.migrations.base import Files, State

FOLDER = "imported"  # in the run directory
NO_DATA_FITS = -1  # as a checksum


class StoredData:
    """Imports a run's data into its directory, unless a script can read the same rows where they are.

    `settings` are the run's old ones. With `keeps_limit`, the script still applies --data-limit itself.
    """

    def __init__(
        self, run_dir: Path, settings: State, pixels: bool, sensors: Sequence[str] = (), keeps_limit: bool = False
    ) -> None:
        self.settings = settings
        self.data_dir = settings["data_dir"]
        self.is_imported = False
        self.new_checksum: int | None = None
        self.source = None
        limit = settings.get("data_limit", 0)
        self.changes_rows = bool(settings.get("relabel_rewards") or (limit and not keeps_limit))
        if not Path(self.data_dir).is_dir():
            print(f"note: there is no {self.data_dir}, so {run_dir} cannot check the --data-dir that it resumes with")
            return
        try:
            self.source = source = Source(Path(self.data_dir), pixels, sensors, limit)
        except UserError as error:
            print(f"note: {run_dir} cannot check the --data-dir that it resumes with, since {error}")
            return
        is_as_stored = [source.frame_key, *source.vector_keys] in (["observation"], ["", "observation"])
        is_direct = is_as_stored and all(file.has_our_layout for file in source.files)
        if not is_direct or self.changes_rows:
            self.is_imported = True
            self.data_dir = str(run_dir.resolve() / FOLDER)

    def files(self) -> Files:
        """Take them all before asking for the checksum."""
        if not (self.source and self.is_imported):
            return
        names = ("env_id", "env_kwargs", "action_repeat")
        about = {name: self.settings[name] for name in names if name in self.settings}
        about = about if self.settings.get("relabel_rewards") else self.source.about
        checksums = []
        for name, content in imported_files(self.source, about, self.settings.get("relabel_rewards", False)):
            checksums.append(checksum_of([member.CRC for member in ZipFile(io.BytesIO(content)).infolist()]))
            yield Path(FOLDER, name), content
        self.new_checksum = checksum_of(checksums)

    def checksum(self, old: int | None) -> int | None:
        """What a checkpoint must now hold: None if it is unknown. Data that had changed stays refused."""
        if self.source is None:
            return NO_DATA_FITS if self.changes_rows else None
        return self.new_checksum if self.is_imported and old == self.source.checksum else old
