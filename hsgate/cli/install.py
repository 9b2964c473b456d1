"""Which gate the command line is about: the user's own, or the one that `deploy/hsgate.service` runs."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from dotenv import dotenv_values

from hsgate.config import places
from hsgate.queue.folder import Folder


class Install:
    """The gate that a command is about: the one that the user names, else their own running one, else the service."""

    def __init__(self, config: str | None, environ: Mapping[str, str], root: Path = Path("/")) -> None:
        self._option = config
        self._given = {name: value for name, value in environ.items() if value}
        self._service_config, self._service_data = root / "etc/hsgate/config.yaml", root / "var/lib/hsgate"

    @cached_property
    def folder(self) -> Folder:
        return Folder(places.data_folder(self._given if places.DATA in self._given else self.environ))

    @cached_property
    def config(self) -> Path | None:
        return places.config_path(self._option, self.environ) or self.folder.last_config()

    @cached_property
    def environ(self) -> Mapping[str, str]:
        """The gate's own environment. The service's may be for root alone to read."""
        if not self.is_service:
            return self._given
        from_file = dotenv_values(self._service_config.with_name("env"), interpolate=False)
        return {
            places.DATA: str(self._service_data),
            **{name: value for name, value in from_file.items() if value},
            places.CONFIG: str(self._service_config),
            **self._given,
        }

    @cached_property
    def is_service(self) -> bool:
        """Whether it is the service. Before `hsgate init` has written its config, naming that file says so."""
        if not (self._service_config.exists() or places.config_path(self._option, {}) == self._service_config):
            return False
        own = Folder(places.data_folder(self._given))
        return own.path == self._service_data if places.DATA in self._given else not own.is_claimed()
