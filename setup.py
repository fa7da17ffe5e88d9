"""Packaging. Everything that can change is in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_namespace_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
extras = {name: settings[f"{name}_requirements"].split() for name in ("onnx", "course", "dev")}
extras["dev"] += extras["onnx"] + extras["course"]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    keywords=settings["keywords"],
    license="Apache-2.0",
    python_requires=f">={settings['min_python']}",
    packages=find_namespace_packages(include=["echodiffusion*"]),
    package_data={"echodiffusion": ["py.typed"], "echodiffusion.weights": ["*.json", "*.safetensors", "*.md"]},
    install_requires=settings["requirements"].split(),
    extras_require=extras,
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "nbdev": ["echodiffusion=echodiffusion._modidx:d"],
    },
)
