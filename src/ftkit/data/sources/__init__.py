"""Where rows come from: files, folders, globs, the hub, torchtune's builders, and the user's transform."""

import os

# Unless told not to, `datasets` reports each data set that it loads to a server of its own, even a local folder's kind.
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
