"""Runs the notebooks, and saves them with their outputs."""

import os
import pathlib

import nbclient
import nbformat

os.environ["PYTHONWARNINGS"] = "ignore:IProgress not found"  # From tqdm, without ipywidgets.
for path in pathlib.Path(__file__).parent.glob("*.ipynb"):
    notebook = nbclient.execute(nbformat.read(path, 4), record_timing=False, coalesce_streams=True)
    nbformat.write(notebook, path)
