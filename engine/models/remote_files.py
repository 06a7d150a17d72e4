"""Downloads a model from a remote store. Its revision is a hash of its files' sizes and versions."""

from collections.abc import Collection
from pathlib import Path

from rlctl.errors import BadInput
from rlctl.system import model_files
from rlctl.system.remote import downloads
from rlctl.system.remote.folder import RemoteFolder

_KEY = "model.path"


def download(url: str, revision: str | None, patterns: Collection[str]) -> Path:
    """Download a model's small files, and those that match a pattern, to a folder named by its revision."""
    store = RemoteFolder(_KEY, url)
    everything = store.files(enter=lambda folder: folder == model_files.TEMPLATES)
    listed = {name: everything[name] for name in model_files.all_read(everything)}
    if not {"config.json", "adapter_config.json"} & set(listed):
        raise BadInput(_KEY, f"{url} has no config.json", "Give a folder that `save_pretrained` wrote.")
    if not all(file.version for file in listed.values()):
        cause = f"the store tells no version of the files in {url}, so a change could not be noticed"
        raise BadInput(_KEY, cause, "Copy the model to a local folder.")
    folder = downloads.cache_folder([store.url, listed])
    if revision not in (None, folder.name):
        cause = f"the files in {url} have the revision {folder.name}, and not {revision}"
        raise BadInput(_KEY, cause, "If they were changed on purpose, submit again, without a revision.")
    downloads.fetch(store, listed, {name: folder / name for name in model_files.chosen(listed, patterns)})
    return folder
