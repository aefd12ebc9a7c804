"""Reads the requirements in pyproject.toml for the Makefile, so that no version is written twice.

requirements.py dev       print the package's dependencies and the `dev` extra
requirements.py lowest    print the package's dependencies, with those in LOWEST pinned to their floors
requirements.py proto     print the tools that generate the gRPC stubs
requirements.py check     import each package in LOWEST, and fail unless its version is its floor
"""

import re
import sys
import tomllib
from importlib import import_module, metadata
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
FLOORS = dict(re.findall(r"^([\w-]+)\S*>=([\d.]+)", "\n".join(PROJECT["dependencies"]), re.MULTILINE))

# The distributions that `make test-lowest` holds at their floors, each with the module that it provides.
LOWEST = {
    "grpcio": "grpc",
    "grpcio-health-checking": "grpc_health",
    "grpcio-reflection": "grpc_reflection",
    "huggingface_hub": "huggingface_hub",
    "llguidance": "llguidance",
    "protobuf": "google.protobuf",
    "ray": "ray",
    "sentencepiece": "sentencepiece",
    "tokenizers": "tokenizers",
    "transformers": "transformers",
}
# Generated code needs a protobuf runtime at least as new as its generator. The grpcio-tools that was released with
# the lowest grpcio generates for the lowest protobuf.
STUB_GENERATOR = f"grpcio-tools=={FLOORS['grpcio']}"
LOWEST_TEST_TOOLS = [
    STUB_GENERATOR,
    "anthropic",
    "httpx",
    "hypothesis",
    "openai",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
]

REQUIREMENTS = {
    "dev": [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["dev"]],
    "lowest": [*PROJECT["dependencies"], *(f"{name}=={FLOORS[name]}" for name in LOWEST), *LOWEST_TEST_TOOLS],
    "proto": [STUB_GENERATOR, "mypy-protobuf"],
}


def check_lowest() -> None:
    """Exits with an error unless importing each package in LOWEST gives its floor version."""
    from packaging.version import Version

    for name, module_name in LOWEST.items():
        module, installed = import_module(module_name), metadata.distribution(name)
        if not Path(module.__path__[0]).is_relative_to(str(installed.locate_file(""))):
            sys.exit(f"{module_name} is imported from {module.__path__[0]}, which is not the installed {name}")
        if Version(installed.version) != Version(FLOORS[name]):
            sys.exit(f"{name} is at {installed.version}, but its floor is {FLOORS[name]}")
        print(name, installed.version)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["check"]:
            check_lowest()
        case [name] if name in REQUIREMENTS:
            print(*REQUIREMENTS[name], sep="\n")
        case _:
            sys.exit(__doc__)
