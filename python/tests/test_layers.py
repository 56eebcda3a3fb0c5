"""No module imports itself, however indirectly."""

import ast
import graphlib
import re
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "nearwire"
NATIVE = Path(__file__).parents[1] / "src"
MODULES = {path.stem: path for path in PACKAGE.glob("*.py*") if path.suffix != ".typed"}


def code_of(path):
    return re.sub(r"//.*", "", path.read_text())


def python_imports(path):
    """The package's modules that a file imports anywhere, in functions and for types too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = ["nearwire"] * node.level + [node.module] * bool(node.module)
            names = [".".join([*parent, alias.name]) for alias in node.names]
        else:
            continue
        for package, _, inner in (name.partition(".") for name in names):
            if package == "nearwire":
                module = inner.partition(".")[0]
                yield module if module in MODULES else "__init__"


def rust_imports(path, modules):
    for single, several in re.findall(r"crate::(?:(\w+)|\{([^;]*)\};)", code_of(path)):
        yield from modules & {single, *re.findall(r"\w+", several)}


def circle_in(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_the_python_modules_and_the_native_one_form_no_circle():
    imports = {name: set(python_imports(path)) for name, path in MODULES.items()}
    for path in NATIVE.glob("*.rs"):
        named = re.findall(r'import\([^"]*"nearwire\.?(\w*)"', code_of(path))
        imports["_native"] |= {name or "__init__" for name in named}
    assert "_native" in imports["__init__"] and "_asyncio" in imports["_native"]
    assert circle_in(imports) is None


def test_the_modules_of_the_extension_form_no_circle():
    files = {path.stem: path for path in NATIVE.glob("*.rs")}
    imports = {name: set(rust_imports(path, files.keys())) for name, path in files.items()}
    assert {"errors", "handles"} <= imports["endpoint"]
    assert circle_in(imports) is None
