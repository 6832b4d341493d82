"""Download a file into the cache, with its checksum verified and progress on standard error."""

import logging
from pathlib import Path

from fedloom.settings.cache import cache_root, cached
from fedloom.settings.errors import Refused

TIMEOUT = (3, 15)  # seconds to connect, and of silence after that


def downloaded(dataset: str, file: str) -> Path:
    """Where an earlier download would be."""
    return cache_root() / "downloads" / f"{dataset}-{file}" / file


def download(dataset: str, url: str, file: str, md5: str | None, cure: str) -> Path:
    """Fetch `file` in one attempt, or refuse with `cure`, which says how else to get it."""
    try:
        key = downloaded(dataset, file).parent.name
        return cached("downloads", key, lambda folder: _fetch(url, md5, folder / file)) / file
    except OSError as error:  # which the errors of requests are
        cause = f"failed ({error.strerror or type(error).__name__})"
    except ValueError:
        cause = "gave a file with the wrong checksum"
    raise Refused(f"There is no local copy of {dataset}, and downloading {url} {cause}. {cure}")


def _fetch(url: str, md5: str | None, target: Path) -> None:
    import pooch
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    console = Console(stderr=True)
    with Progress(*Progress.get_default_columns(), DownloadColumn(), console=console) as progress:
        task = progress.add_task(target.name, total=None, visible=False)

        class Bar:
            """The part of tqdm's interface that pooch drives."""

            total = 0

            def update(self, count: int) -> None:
                progress.update(task, advance=count, total=self.total or None, visible=True)

            def reset(self) -> None:
                progress.update(task, completed=0)

            def close(self) -> None:
                progress.refresh()

        pooch.get_logger().setLevel(logging.WARNING)  # its own line names a scratch folder
        fetch = pooch.HTTPDownloader(progressbar=Bar(), chunk_size=2**16, timeout=TIMEOUT)
        pooch.retrieve(url, md5 and f"md5:{md5}", target.name, target.parent, downloader=fetch)
