"""The commands."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from hsgate.cli import render
from hsgate.cli.admin_client import Api
from hsgate.cli.install import Install
from hsgate.config import places
from hsgate.prose import count, moment, printable
from hsgate.queue import backup as backups
from hsgate.queue.fates import KEPT_DAYS
from hsgate.queue.file import StoreError
from hsgate.queue.model import Json, Scope

if TYPE_CHECKING:
    from hsgate.config.settings import Settings

F = TypeVar("F", bound=Callable[..., None])
_WORK_LEFT = 4
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class BadConfig(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except PermissionError as error:
            message = f"This user may not use {error.filename}. Run this with sudo, or as the gate's user."
            raise click.ClickException(message) from None
        except (OSError, StoreError) as error:
            raise click.ClickException(str(error)) from None


def _remember_config(context: click.Context, _: object, path: str | None) -> None:
    context.obj = path


def _seconds(_: object, __: object, text: str | None) -> float | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]*\.?[0-9]+) ?([smhd]?)", text)):
        raise click.BadParameter("write a time such as 90s, 30m, 2h or 1d")
    return float(match[1]) * _UNITS[match[2]]


def _all_of(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


configured = click.option(
    "--config", metavar="FILE", expose_value=False, callback=_remember_config, help="The gate's config."
)
config_of_init = click.option("--config", metavar="FILE", help="The gate's config.  [default: config.yaml]")
reporting = _all_of(configured, click.option("--json", "as_json", is_flag=True, help="Print JSON."))
scoped = _all_of(click.argument("bank", required=False), click.argument("document", required=False))
one_write = click.option("--write", type=int, help="One write, by its number.")
paged = _all_of(
    click.option("--limit", default=50, show_default=True, help="Rows on a page."),
    click.option("--after", default=0, help="Where the last page ended."),
)


@click.group(cls=_Commands)
@click.version_option(package_name="hsgate")
def main() -> None:
    """See what hsgate has queued, and act on it.

    Finds this user's gate or the systemd service, or else the one whose data folder is $HINDSIGHT_GATE_DATA.
    Exits with 1 on an error, 2 on bad usage or config, 3 if the gate does not answer, and 4 if work was left undone.
    """


@main.command()
@reporting
def status(as_json: bool) -> None:
    """Show what is waiting, why, and until when."""
    report = _api().get("status")
    _print(report, as_json, render.status(report))


@main.command("list")
@click.argument("bank", required=False)
@click.option("--set-aside", is_flag=True, help="List the writes that were set aside.")
@paged
@reporting
def list_(bank: str | None, set_aside: bool, limit: int, after: int, as_json: bool) -> None:
    """List queued documents, oldest first."""
    page = _api().get("writes" if set_aside else "documents", bank=bank, set_aside=set_aside, limit=limit, after=after)
    _print_page(page, as_json, render.writes if set_aside else render.documents)


@main.command()
@click.argument("bank")
@click.argument("document")
@click.option("--content", is_flag=True, help="Show what each write holds.")
@paged
@reporting
def show(bank: str, document: str, content: bool, limit: int, after: int, as_json: bool) -> None:
    """Show what has become of each of a document's writes, oldest first."""
    page = _api().get("writes", bank=bank, document=document, ended=True, content=content, limit=limit, after=after)
    if not page["items"] and not after:
        raise click.ClickException(f"The gate has seen no write to that document in the last {KEPT_DAYS} days.")
    _print_page(page, as_json, render.writes)


@main.command()
@click.argument("words", nargs=-1, required=True)
@click.option("--bank", help="Search only this bank.")
@click.option("--limit", default=20, show_default=True, help="The most hits to show.")
@reporting
def find(words: tuple[str, ...], bank: str | None, limit: int, as_json: bool) -> None:
    """Find queued text, and Hindsight's facts, with all of these WORDS. Exits with 1 if there are none.

    If Hindsight needs a key, set HINDSIGHT_API_KEY.
    """
    key = os.environ.get("HINDSIGHT_API_KEY", "").strip() or None
    found = _api().post("find", q=" ".join(words), bank=bank, limit=limit, key=key)
    _print(found, as_json, render.hits(found))
    sys.exit(0 if found["items"] else 1)


@main.command()
@scoped
@click.option("--wait", is_flag=True, help="Wait until the writes are stored and their facts consolidated.")
@reporting
def flush(bank: str | None, document: str | None, wait: bool, as_json: bool) -> None:
    """Send what is queued now, ignoring windows, pause and busy signals."""
    api = _api()
    before = api.get("tally", bank=bank, document=document)
    answer = api.post("flush", bank=bank, document=document)
    if not wait:
        _print(answer, as_json, [answer["text"]])
        return
    if before["writes"] and not answer["sends"]:
        click.echo(answer["text"], err=True)

    def tally() -> Json:
        return api.get("tally", bank=bank, document=document, queued_by=answer["queued_by"])

    with click.progressbar(
        length=before["writes"], label="Flushing", show_pos=True, file=sys.stderr, hidden=as_json
    ) as bar:
        while (now := tally())["flushing"]:
            bar.update(max(before["writes"] - now["writes"] - bar.pos, 0))
            time.sleep(0.25)
        bar.update(max(before["writes"] - now["writes"] - bar.pos, 0))
    left = list(render.left_by_flush(now, newly_set_aside=max(now["set_aside"] - before["set_aside"], 0)))
    _print(now, as_json, left or ["Flushed."])
    sys.exit(_WORK_LEFT if left else 0)


@main.command()
@click.argument("duration", required=False, callback=_seconds)
@reporting
def pause(duration: float | None, as_json: bool) -> None:
    """Start nothing more, until resumed or for a DURATION such as 2h."""
    _print_done(_api().post("pause", seconds=duration), as_json)


@main.command()
@reporting
def resume(as_json: bool) -> None:
    """End a pause."""
    _print_done(_api().post("resume"), as_json)


@main.command()
@scoped
@one_write
@click.option("--new-key", is_flag=True, help="Ask for a key to send them with, or read it from standard input.")
@click.option("--caller", metavar="ID", help="Only this caller's writes. --new-key lists the ids if there are several.")
@click.option("--unprotected", is_flag=True, help="Store those set aside for a bank's weaker protections all the same.")
@reporting
def retry(
    bank: str | None,
    document: str | None,
    write: int | None,
    caller: str | None,
    new_key: bool,
    unprotected: bool,
    as_json: bool,
) -> None:
    """Put set-aside writes back in the queue."""
    api, key = _api(), None
    if new_key:
        caller = caller or _choose_caller(api.get("callers", bank=bank, document=document, write=write)["items"])
        # Never an argument, where other users and the shell's history would see it.
        key = click.prompt("New key", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.readline().strip()
    done = api.post("retry", bank=bank, document=document, write=write, caller=caller, key=key, unprotected=unprotected)
    _print_done(done, as_json)


@main.command()
@scoped
@one_write
@click.option("--waiting", is_flag=True, help="Also drop writes that are not set aside.")
@click.option("--all", "everything", is_flag=True, help="In every bank.")
@click.option("--yes", is_flag=True, help="Do not ask.")
@reporting
def drop(
    bank: str | None, document: str | None, write: int | None, waiting: bool, everything: bool, yes: bool, as_json: bool
) -> None:
    """Delete set-aside writes for good."""
    if bank is None and write is None and not everything:
        raise click.UsageError("Name a BANK or a --write, or say --all.")
    api = _api()
    chosen: Json = {
        "bank": bank,
        "document": document,
        "write": write,
        "waiting": waiting or write is not None,
        "all": everything,
    }
    if not yes:
        asked = api.post("drop", **chosen, dry_run=True)
        if asked["writes"]:
            click.confirm(printable(asked["text"]), abort=True, err=True)
        chosen["question"] = asked["question"]
    _print_done(api.post("drop", **chosen), as_json)


@main.command()
@scoped
@click.option(
    "--workers-restarted", is_flag=True, help="Every worker of Hindsight's has been restarted since the work began."
)
@click.option("--id", "ids", multiple=True, metavar="ID", help="Only this work, by the id that a release lists.")
@click.option("--yes", is_flag=True, help="Do not ask.")
@reporting
def release(
    bank: str | None, document: str | None, workers_restarted: bool, ids: tuple[str, ...], yes: bool, as_json: bool
) -> None:
    """Cancel work that is stuck in Hindsight, and queue its writes again once no worker can have them."""
    api = _api()
    found = api.post("release", bank=bank, document=document, ids=ids or None, dry_run=True)["items"]
    for work in found:
        click.echo(printable(f"{work['id']}  The {work['text']}."), err=True)
    if found and workers_restarted and sys.stdin.isatty() and not yes:
        newest = moment(max(work["since"] for work in found))
        click.confirm(f"Has every worker of Hindsight's been restarted since {newest}?", abort=True, err=True)
    done = api.post("release", ids=[work["id"] for work in found], workers_restarted=workers_restarted)
    if any(work["outcome"] == "may_be_running" for work in done["items"]):
        done["text"] += " To say so, add --workers-restarted."
    _print_done(done, as_json)


@main.command()
@click.option("--hindsight", metavar="URL", help="Hindsight's API.")
@click.option("--model", metavar="URL", help="The model server that Hindsight and your chat share.")
@click.option("--listen", metavar="HOST:PORT", help="The gate's address for memory clients.")
@click.option("--model-listen", metavar="HOST:PORT", help="The gate's address for chat, and for Hindsight's calls.")
@click.option("--config", metavar="FILE", help="Where to write it.  [default: config.yaml]")
@click.option("--overwrite", is_flag=True, help="Replace that file without asking.")
def init(config: str | None, overwrite: bool, **given: str | None) -> None:
    """Write a config for this machine. With no addresses, look for the servers on their usual ports."""
    from hsgate.cli import init as initial  # Twisted is slow to import, and most commands do not need it.

    path = _config_to_use(config)
    initial.run(initial.Addresses(**given), path, Install(str(path), os.environ), overwrite=overwrite)


@main.command()
@config_of_init
def run(config: str | None) -> None:
    """Run the gate in this terminal, as `twistd -n hsgate` does."""
    from twisted.scripts import twistd

    sys.argv = ["twistd", "--nodaemon", "hsgate", "--config", str(_existing_config(config))]
    twistd.run()


@main.group()
def service() -> None:
    """Start the gate at each login, as a systemd user unit or a launchd agent."""


@service.command("install")
@config_of_init
def install_service(config: str | None) -> None:
    """Write the service, and start it. Run this again to restart it with another config, or after an upgrade."""
    from hsgate.cli import user_service

    path, manager = _existing_config(config), user_service.for_this_system(os.environ)
    install = Install(str(path), os.environ)
    if install.is_service:
        raise click.ClickException("This machine has hsgate as a system service. Start that one with systemctl.")
    settings = _settings(install)
    if install.folder.is_claimed() and not manager.file.exists():
        raise click.ClickException("A gate is already running. Stop it, and run this again.")
    for line in user_service.install(manager, path, settings, os.environ):
        click.echo(printable(line))


@service.command("uninstall")
def uninstall_service() -> None:
    """Stop and remove the service. The config and the queue stay."""
    from hsgate.cli import user_service

    manager = user_service.for_this_system(os.environ)
    if not manager.file.exists():
        raise click.ClickException(f"No service is installed: there is no {manager.file}.")
    install, settings = Install(None, manager.variables()), None
    click.echo(printable(user_service.uninstall(manager)))
    with suppress(BadConfig):
        settings = _settings(install)
    writes = backups.count_undelivered(install.folder.queue) if install.folder.queue.exists() else 0
    for line in user_service.what_is_left(writes, install, settings, os.environ):
        click.echo(printable(line))


@main.command()
@click.option("--prove", is_flag=True, help="Have Hindsight extract one sentence, which stores nothing.")
@click.option("--documents", is_flag=True, help="Instead, find stored documents with text that was never extracted.")
@click.option("--mend", is_flag=True, help="Do that, and queue their repair.")
@reporting
def check(prove: bool, documents: bool, mend: bool, as_json: bool) -> None:
    """Test the config and each link of the running system, and say what to change."""
    from hsgate.cli import check as checks

    if prove and (documents or mend):
        raise click.UsageError("--prove tests the set-up, and --documents what is stored. Run them one at a time.")
    if documents or mend:
        _check_documents(mend=mend, as_json=as_json)
        return

    def show_and_exit(report: Json) -> None:
        _print(report, as_json, checks.describe(report))
        sys.exit(BadConfig.exit_code if not report["valid"] else 0 if report["passed"] else 1)

    install = _install()
    checks.run(_settings(install), install, show_and_exit, prove=prove)


@main.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@reporting
def backup(file: Path, as_json: bool) -> None:
    """Copy the queue to a new FILE. The copy holds content and keys."""
    writes = backups.backup(_queue(), file, time.time())
    _print({"file": str(file), "writes": writes}, as_json, [f"Copied {count(writes, 'write')}."])


@main.command()
@scoped
@configured
def export(bank: str | None, document: str | None) -> None:
    """Print writes as JSON Lines, without keys: each line is a retain to post to its `path`."""
    for line in backups.export(_queue(), Scope(bank, document)):
        click.echo(json.dumps(line))


@main.command()
@configured
def page() -> None:
    """Print the address of the operator's page, token included, and open it on a desktop."""
    api = _api()
    api.get("status")
    if api.address.startswith("unix:"):
        raise click.ClickException(
            "The gate listens on a unix socket, which no browser opens. Put a reverse proxy before it."
        )
    url = f"{api.address}/admin/#token={api.token}"
    click.echo(url)
    if sys.stdout.isatty():
        click.launch(url)


def _check_documents(*, mend: bool, as_json: bool) -> None:
    from hsgate.cli import documents

    def show_and_exit(report: Json) -> None:
        _print(report, as_json, documents.describe(report))
        sys.exit(1 if documents.has_gaps_left(report) else 0)

    install, api = _install(), _api()
    api.get("tally")  # The gate examines each document, so it must be running.
    key = install.environ.get("HINDSIGHT_API_KEY", "").strip()
    documents.run(_settings(install), api, key, show_and_exit, mend=mend, quiet=as_json)


def _choose_caller(callers: list[Json]) -> str | None:
    if len(callers) < 2:
        return None
    click.echo("\n".join(["These writes were made with several keys.", *render.callers(callers)]), err=True)
    if not sys.stdin.isatty():
        raise click.UsageError("Say whose key is new, with --caller ID.")
    number = click.prompt("Whose key is new", type=click.IntRange(1, len(callers)), err=True)
    return str(callers[number - 1]["caller"])


def _config_to_use(option: str | None) -> Path:
    return places.config_path(option, os.environ) or Path("config.yaml").absolute()


def _existing_config(option: str | None) -> Path:
    if not (path := _config_to_use(option)).exists():
        raise BadConfig(f"There is no {path}. Write one with `hsgate init`, or name yours with --config.")
    return path


def _install() -> Install:
    return Install(click.get_current_context().obj, os.environ)


def _queue() -> Path:
    (queue := _install().folder.queue).stat()  # SQLite would not say why it cannot open it.
    return queue


def _settings(install: Install) -> "Settings":
    from hsgate.config import loading  # It would double the time of the commands that do not need it.

    try:
        return loading.load(install.config, install.environ)
    except loading.ConfigError as error:
        raise BadConfig(str(error)) from None


def _api() -> Api:
    install = _install()
    return Api(install.folder, lambda: _settings(install).listen)


def _print(answer: Json, as_json: bool, lines: Iterable[str]) -> None:
    click.echo(json.dumps(answer, indent=2) if as_json else "\n".join(lines))


def _print_page(page: Json, as_json: bool, table: Callable[[list[Json]], Iterable[str]]) -> None:
    more = [f"For more, add --after {page['next']}"] if page["next"] else []
    _print(page, as_json, [*table(page["items"]), *more] if page["items"] else ["Nothing."])


def _print_done(done: Json, as_json: bool) -> None:
    _print(done, as_json, [printable(done["text"])])
    sys.exit(_WORK_LEFT if done.get("left") or done.get("moved_on") else 0)
