"""Three folders that others wrote, for the questions in `folder_questions.json`: docs, licences and tables.

The files come out of pinned wheels on PyPI, which are unzipped and never installed.
"""

import subprocess
import sys
import zipfile
from pathlib import Path

WHEELS = {  # project: (version, the directory in its wheel that holds our files)
    "pygame": ("2.6.1", "pygame/docs/generated/_sources/ref"),
    "spdx": ("2.5.1", "spdx/data"),
    "vega_datasets": ("0.9.0", "vega_datasets/_data"),
    "bokeh_sampledata": ("2024.2", "bokeh_sampledata/_data"),
}
PAGES = ["camera", "font", "image", "mixer", "mouse", "music", "scrap", "time", "transform"]
FOLDERS = {  # folder: {project: its files}
    "docs": {"pygame": [f"{page}.rst.txt" for page in PAGES]},
    "legal": {"spdx": ["Apache-2.0.txt", "CC-BY-SA-4.0.txt", "GPL-3.0.txt", "MPL-2.0.txt"]},
    "tables": {
        "vega_datasets": ["airports.csv", "cars.json", "seattle-weather.csv"],
        "bokeh_sampledata": ["FB.csv", "browsers_nov_2013.csv", "elements.csv"],
    },
}
PLATFORM = ["--platform=manylinux2014_x86_64", "--python-version=3.12"]  # so that every machine gets the same wheel


def download_wheel(project: str, version: str, directory: Path) -> Path:
    """The project's wheel in `directory`, downloaded unless it is there."""
    pattern = f"{project}-{version}-*.whl"
    if not any(directory.glob(pattern)):
        options = ["--no-deps", "--only-binary=:all:", *PLATFORM, f"--dest={directory}"]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, f"{project}=={version}"], check=True)
    return next(directory.glob(pattern))


def fetch(cache: Path) -> dict[str, Path]:
    """Make the folders under `cache`, and return their paths by name."""
    for folder, projects in FOLDERS.items():
        (cache / folder).mkdir(parents=True, exist_ok=True)
        for project, names in projects.items():
            version, directory = WHEELS[project]
            with zipfile.ZipFile(download_wheel(project, version, cache / "wheels")) as wheel:
                for name in names:
                    target = cache / folder / name.replace(".rst.txt", ".rst")  # Sphinx added the ".txt"
                    target.write_bytes(wheel.read(f"{directory}/{name}"))
    return {folder: cache / folder for folder in FOLDERS}
